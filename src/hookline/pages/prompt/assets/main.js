// A prompt's tokens, the latents on the chosen one, and what is known of the chosen latent.

const { tokens, sites, predictions, latents, examples, why } = data;
const state = { position: tokens.findLastIndex((token) => token.kept), latent: undefined };

const largestOf = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0) || 1;
const signed = (score) => (score < 0 ? "−" : "+") + Math.abs(score).toFixed(largestScore < 0.1 ? 4 : 2);
const sideOf = (score) => (score < 0 ? "var(--down)" : "var(--up)");
const largestScore = largestOf(why?.largest.map(([, , score]) => score) ?? []);
const scoreOf = (latent, position) => why?.scores[latent]?.[position];
const strongestOn = (position) => tokens[position].layers.flatMap(({ top }) => top.slice(0, 1));

function scoreBadge(score) {
  const attributes = { title: "Its effect on the target", "--side": sideOf(score), "--heat": Math.min(Math.abs(score) / largestScore, 1) };
  return element("span.score", attributes, signed(score));
}

// A latent without a label goes by the tokens of its top examples, or else by those it promotes.
function gist(latent) {
  const { label, sides: [promoted = []] } = latents[latent];
  if (label) return element("bdi.gist", { title: label }, visible(label));
  const own = unpackExamples(examples, latent).flatMap(({ tokens }) => tokens.find(({ focus }) => focus)?.text ?? []);
  const [sign, title, texts] = own.length
    ? ["on", "The tokens of its top examples", own]
    : ["→", "The tokens that it promotes", promoted.map(([text]) => text)];
  const distinct = [...new Set(texts.map((text) => visible(text.trim() || text.replace(/ +/g, "␣"))))];
  return element("bdi.gist.faint", { title }, distinct.length ? `${sign} ${distinct.slice(0, 3).join(", ")}` : "");
}

function latentRow(latent, position, site, ...rest) {
  const attributes = { "data-latent": latent, "data-position": position };
  const row = element("button.row", attributes, element("span.id", { title: site }, latents[latent].name), gist(latent), rest);
  row.onclick = () => choose(position, latent);
  return row;
}

function showFiring() {
  const { position } = state;
  const { text, kept, layers } = tokens[position];
  const lists = layers.map(({ count, top }, layer) => {
    const peak = largestOf(top.map((latent) => latents[latent].values[position]));
    const rows = top.map((latent) => {
      const [value, score] = [latents[latent].values[position], scoreOf(latent, position)];
      const badge = element("span.value", { title: "Its activation", "--heat": Math.abs(value) / peak }, activation(value));
      return latentRow(latent, position, sites[layer], badge, score !== undefined && scoreBadge(score));
    });
    return section("site", sites[layer], count > top.length ? `${top.length} of ${whole(count)} active` : `${count} active`, rows);
  });
  const sums = why && element("p.numbers", {}, fact(signed(why.totals[position]), "from latents"), fact(signed(why.errors[position]), "from the error term"));
  const leftOut = element("p.empty", {}, "This position is left out, as it is in collection, so no coder has seen its like.");
  const heading = element("h2", {}, `Position ${position}`, text && chip(text));
  byId("firing").replaceChildren(heading, ...(kept ? [sums, ...lists] : [leftOut]).filter(Boolean));
}

function showDetail() {
  const { position, latent } = state;
  if (latent === undefined) {
    byId("detail").replaceChildren(element("p.empty", {}, "Choose a latent to see where it fires and what it promotes."));
    return;
  }
  const { name, site, label, values, sides, hasExamples } = latents[latent];
  const score = scoreOf(latent, position);
  const facts = [
    fact(activation(values[position] ?? 0), `at position ${position}`),
    score !== undefined && fact(signed(score), "effect there"),
    fact(whole(Object.keys(values).length), `of ${whole(tokens.length)} tokens`),
  ];
  const parts = [
    element("h2", {}, `Latent ${name}`, element("span.chip", { style: "max-width: 60%" }, site)),
    label && element("div.label", {}, element("bdi", {}, visible(label))),
    element("p.numbers", {}, facts),
    sides.length && effectSections(sides.map((side) => side.map(([text, logit]) => ({ text, logit })))),
    hasExamples && exampleSection(unpackExamples(examples, latent)),
  ];
  byId("detail").replaceChildren(...parts.filter(Boolean));
  alignPassages(byId("detail"));
}

// Tokens show the chosen latent's activation. Without one they show all the latents on each.
function heat() {
  if (state.latent !== undefined) {
    const { name, values } = latents[state.latent];
    return { values: tokens.map((_, at) => values[at] ?? 0), legend: `Shaded by the activation of latent ${name}. Escape lets go of it.` };
  }
  if (why) return { values: why.totals, isScore: true, legend: "Shaded by the summed effect of each token's latents: green raises the target, pink lowers it." };
  const values = tokens.map((_, at) => Math.max(0, ...strongestOn(at).map((latent) => latents[latent].values[at])));
  return { values, legend: "Shaded by each token's strongest activation." };
}

function showTokens() {
  const { values, isScore, legend } = heat();
  const peak = largestOf(values);
  buttons.forEach((button, position) => {
    button.style.setProperty("--heat", Math.abs(values[position]) / peak);
    button.style.setProperty("--side", isScore ? sideOf(values[position]) : "var(--fire)");
    button.setAttribute("aria-pressed", position === state.position);
    button.tabIndex = position === state.position ? 0 : -1;
    button.title = `Position ${position}: ${tokens[position].kept ? rounded(values[position]) : "left out"}`;
  });
  byId("legend").textContent = legend;
}

function choose(position, latent) {
  // The list is kept while the token is, so that the keyboard's focus stays on its row.
  const hasMoved = position !== state.position;
  Object.assign(state, { position, latent });
  if (hasMoved) showFiring();
  showTokens();
  showDetail();
  for (const row of document.querySelectorAll(".row")) {
    row.setAttribute("aria-pressed", Number(row.dataset.latent) === latent && Number(row.dataset.position) === position);
  }
}

// A token that holds only the start of a character has no text of its own.
const buttons = tokens.map(({ text, kept }, position) => {
  const button = element(kept ? "button.token" : "button.token.out", {}, visible(text) || "·");
  button.onclick = () => choose(position, state.latent);
  return button;
});
byId("tokens").append(...buttons.flatMap((button, at) => (tokens[at].text.endsWith("\n") ? [button, element("br", {})] : button)));

byId("tokens").onkeydown = (event) => {
  const step = getComputedStyle(byId("tokens")).direction === "rtl" ? -1 : 1;
  const moves = { ArrowLeft: state.position - step, ArrowRight: state.position + step, Home: 0, End: tokens.length - 1 };
  const button = buttons[moves[event.key]];
  if (!button) return;
  event.preventDefault();
  button.focus();
  button.click();
};

document.onkeydown = (event) => {
  if (event.key === "Escape") choose(state.position, undefined);
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (!step || !event.target.matches(".row")) return;
  event.preventDefault();
  const rows = [...event.target.closest(".card").querySelectorAll(".row")];
  const row = rows[rows.indexOf(event.target) + step];
  row?.focus();
  row?.click();
};

if (predictions.length) {
  const likeliest = predictions.flatMap(([text, chance]) => [chip(text), element("span.number", {}, percent(chance))]);
  byId("next").append(element("span.faint", {}, "Next token"), ...likeliest);
}

if (why) {
  const rows = why.largest.map(([latent, position, score, site]) => {
    const place = element("span.number", { title: "Position" }, String(position));
    return latentRow(latent, position, site, chip(tokens[position].text), place, scoreBadge(score));
  });
  const meaning = element("p.faint", {}, `How far the target would fall ${why.contrasts ? "with the baseline's" : "without each"} activation.`);
  byId("largest").append(element("h2", {}, "Largest effects"), meaning, ...rows);
}

showFiring();
const [first, firstPosition] = why?.largest[0] ?? [strongestOn(state.position)[0], state.position];
choose(firstPosition, first);
