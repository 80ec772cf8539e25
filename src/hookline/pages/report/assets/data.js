// The page's data. A latent is known by its index on the page, and an example by its place:
// index * data.places + rank, with the top examples first and those across the range after them.

const { text, images, labels, roles, sources, effects, compared } = data;

const everyIndex = range(0, data.latents.length);
const indexOfLatent = new Map(everyIndex.map((index) => [data.latents[index], index]));

// A set's latents are numbered one layer after another, and are named by layer: "3/127".
const layerOf = (latent) => data.starts.findLastIndex((start) => start <= latent);
const sizeOf = (layer) => data.starts[layer + 1] - data.starts[layer];
const withinLayer = (latent) => latent - data.starts[layerOf(latent)];
const nameOf = (latent) => (data.isSet ? `${layerOf(latent)}/${withinLayer(latent)}` : String(latent));
// What the user calls a latent. `labels` are the store's, of rows.
const labelOf = (latent) => data.latentLabels[latent];
const linkTo = (latent) => `#latent=${nameOf(latent)}`;

// The number of the latent with this name, if the coder has one.
function latentNamed(name) {
  const parts = name.split("/").map(Number);
  const [layer, own] = data.isSet ? parts : [0, ...parts];
  return parts.length === 1 + data.isSet && own < sizeOf(layer) ? data.starts[layer] + own : undefined;
}

// What comparing a crosscoder's two sites found, by its name in `compared`.
const FIGURES = !compared ? {} : {
  relative: { title: "Relative norm", meaning: `0 if it writes only ${data.sites[0]}, 1 if only ${data.sites[1]}` },
  reconstruction: { title: "Reconstruction ratio", meaning: "Near 1 if other latents write its direction into the other site" },
  error: { title: "Error ratio", meaning: "Near 1 if the other site has its direction, and no latent writes that" },
};
const kindLabel = (kind) =>
  ({ first: `Only ${data.sites[0]}`, second: `Only ${data.sites[1]}` })[kind] ?? kind[0].toUpperCase() + kind.slice(1);

const histogramOf = (index) => part(data.histogram, index, data.bins);
const counts = everyIndex.map((index) => histogramOf(index).reduce((sum, count) => sum + count));
const densityOf = (index) => counts[index] / data.storeRows;
const peakOf = (index) => data.values[index * data.places];

function placesOf(index, first = 0, stop = data.places) {
  const start = index * data.places;
  return range(start + first, start + stop).filter((place) => data.rows[place] >= 0);
}
const topPlaces = (index) => placesOf(index, 0, data.top);
const spreadPlaces = (index) => placesOf(index, data.top);

const pieceAt = (spot) => text.pieces[text.tape[spot]];
const labelAt = (place) => labels?.names[labels.index[place]];
const roleAt = (place) => roles?.names[roles.index[place]];
const sourceAt = (place) => sources?.names[sources.index[place]];
const fileAt = (place) => images.names[data.documents[place]];

// Where a character spans several tokens, only the last of them has text.
function focusText(place) {
  let spot = text.focus[place];
  while (spot + 1 < text.stop[place] && !pieceAt(spot)) spot++;
  return pieceAt(spot);
}

function tokensAt(place) {
  const heats = text.windows && part(text.windows, place, text.windows.length / data.rows.length);
  const tokens = range(text.start[place], text.stop[place]).map((spot) => ({
    text: pieceAt(spot),
    value: heats?.[spot - text.focus[place] + text.before],
    focus: Boolean(heats) && spot === text.focus[place],
  }));
  return wholeCharacters(tokens);
}

// The tokens, or else the labels, of a latent's top examples: each once, the commonest first.
function firesOn(index) {
  if (!text?.windows && !labels) return [];
  const times = new Map();
  for (const place of topPlaces(index)) {
    const name = text?.windows ? focusText(place).trim() || focusText(place) : labelAt(place);
    times.set(name, (times.get(name) ?? 0) + 1);
  }
  return [...times.keys()].sort((a, b) => times.get(b) - times.get(a));
}

const effectsOf = (index, side) => packedEffects(effects, index, side);

function once(make) {
  let value;
  return () => (value ??= make());
}

// A test of whether a query is in one of the strings that `stringsOf` gives for a latent.
function searchIn(stringsOf) {
  const joined = once(() => everyIndex.map((index) => stringsOf(index).join("\n").toLowerCase()));
  return (index, query) => joined()[index].includes(query);
}

const wholeText = once(() => {
  const pieces = Array.from(text.tape, (piece) => text.pieces[piece]);
  const offsets = new Uint32Array(pieces.length + 1);
  pieces.forEach((piece, spot) => (offsets[spot + 1] = offsets[spot] + piece.length));
  return { joined: pieces.join(""), offsets };
});

function passageText(place) {
  const { joined, offsets } = wholeText();
  return joined.slice(offsets[text.start[place]], offsets[text.stop[place]]);
}

// The scopes that a search looks in, starting with the one that says most about a latent.
const SCOPES = Object.entries({
  Number: (index, query) => {
    const [wanted, latent] = [query.replace(/^#/, ""), data.latents[index]];
    return /^\d/.test(wanted) && [nameOf(latent), String(withinLayer(latent))].includes(wanted);
  },
  Label: Object.keys(data.latentLabels).length && searchIn((index) => [labelOf(data.latents[index]) ?? ""]),
  "Fires on": searchIn(firesOn),
  Promotes: effects && searchIn((index) => effectsOf(index, 0).map((token) => token.text)),
  "In text": text && searchIn((index) => placesOf(index).map(passageText)),
  Role: roles && searchIn((index) => topPlaces(index).map(roleAt)),
  "File name": images && searchIn((index) => placesOf(index).map(fileAt)),
}).filter(([, matches]) => matches);
