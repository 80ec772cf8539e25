// The graph. Its nodes are the logits, the features, the errors and the tokens, in that order.

const { nodes, effects, examples, validation } = data;
const nodeById = new Map(nodes.map((node) => [node.id, node]));
const latentIndex = new Map(data.latents.map((name, index) => [name, index]));
const answer = nodes[0];

nodes.forEach((node, place) => {
  node.place = place;
  node.influence = data.influence[place];
  node.importance = node.influence + node.probability;
  node.ablation = validation?.ablations.find((one) => one.node === node.id);
  if (node.kind === "feature") node.latent = `${node.layer}/${node.number}`;
});

const sum = (values) => values.reduce((total, value) => total + value, 0);
const byImportance = (a, b) => b.importance - a.importance;
const isEnd = (node) => node.kind === "token" || node.kind === "logit";
const hasInputs = (node) => node.place < data.inputSizes.length;
const edgeAt = (target, source) => target.place * nodes.length + source.place;
const weightOf = (target, source) => (hasInputs(target) ? data.weights[edgeAt(target, source)] : 0);
const isLeftAt = (stop, node) => Boolean((data.nodeStops[node.place] >> stop) & 1);

const sized = (value) => (Math.abs(value) < 10 ? Math.abs(value).toPrecision(2) : Math.abs(value).toFixed(0));
const signed = (value) => (value < 0 ? "−" : "+") + sized(value);
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;

function tokenText(text) {
  const blank = () => text.replace(/ {4,}/g, (run) => `␣×${run.length}`).replaceAll(" ", "␣");
  return visible(text.trim() ? text.replace(/^ /, "") : blank()) || "…";
}

// Side 0 is the promoted tokens, and side 1 the suppressed ones.
const effectsOf = (node, side) => packedEffects(effects, latentIndex.get(node.latent), side);

// [{ row, peak, tokens }], with tokens as `passage` takes them.
const examplesOf = (node) => unpackExamples(examples, latentIndex.get(node.latent));

// The commonest token among a feature's top examples.
function firesOn(node) {
  const texts = examplesOf(node).flatMap(({ tokens }) => tokens.find((token) => token.focus)?.text ?? []);
  const times = (text) => texts.filter((other) => other === text).length;
  return texts.toSorted((a, b) => times(b) - times(a))[0];
}

// A logit of the graph that a feature promotes, or else its first token if that can be read.
function says(node) {
  const texts = effectsOf(node, 0).map((token) => token.text);
  const logit = nodes.find((other) => other.kind === "logit" && texts.includes(other.label));
  return logit?.label ?? (/^\s*$|^<\d+>$/.test(texts[0]) ? undefined : texts[0]);
}

// A number tells a reader nothing, so a feature without a label is shown by a token. Early features
// are mostly about what they read, and late ones at the prompt's end about what comes next.
function guessAt(node) {
  const speaks = node.position === data.tokens.length - 1 && 2 * node.layer >= data.layers;
  const said = effects && speaks && says(node);
  if (said) return `→ ${tokenText(said)}`;
  const read = examples && firesOn(node);
  return read ? `“${tokenText(read)}”` : node.latent;
}

function ownCaption(node) {
  if (isEnd(node)) return tokenText(node.label);
  return node.kind === "error" ? "error" : visible(node.label) || (node.guess ??= guessAt(node));
}

function titleOf(node) {
  return { logit: "Next token", token: "Token", error: "Error", feature: `Feature ${node.latent}` }[node.kind];
}

function whereIs(node) {
  if (node.kind === "logit") return "after the prompt";
  if (node.kind === "token") return `at position ${node.position}`;
  return `layer ${node.layer}, on “${tokenText(data.tokens[node.position])}” at position ${node.position}`;
}
