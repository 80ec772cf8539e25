// What the page was given, with its packed arrays as typed arrays.

const ARRAYS = { Int32: Int32Array, Float32: Float32Array, Float64: Float64Array };

async function inflate({ type, deflated }) {
  const binary = atob(deflated);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new ARRAYS[type](await new Response(stream).arrayBuffer());
}

async function unpack(group) {
  for (const [name, value] of Object.entries(group)) {
    if (value?.constructor !== Object) continue;
    group[name] = value.deflated ? await inflate(value) : await unpack(value);
  }
  return group;
}

const data = await unpack(JSON.parse(document.getElementById("data").textContent));

const range = (start, stop) => Array.from({ length: Math.max(stop - start, 0) }, (_, i) => start + i);
const part = (array, index, each) => array.subarray(index * each, (index + 1) * each);

// A latent's [{ text, logit }] from `promoted`. Side 0 is the promoted tokens, and 1 the suppressed.
function packedEffects({ each, pieces, tokens, logits }, index, side) {
  const start = (2 * index + side) * each;
  return range(start, start + each).map((spot) => ({ text: pieces[tokens[spot]], logit: logits[spot] }));
}
