// Everything about one latent.

function histogram(index) {
  const all = histogramOf(index);
  const used = all.subarray(0, all.findLastIndex((count) => count > 0) + 1);
  const [width, most] = [data.binWidth[index], Math.max(...used)];
  const bars = Array.from(used, (count, bin) =>
    element("i", {
      title: `${rounded(bin * width)} to ${rounded((bin + 1) * width)}: ${whole(count)} rows`,
      "--size": Math.log1p(count) / Math.log1p(most),
      "--heat": (bin + 1) / used.length,
    }),
  );
  const ticks = [0, 0.5, 1].map((share) => element("span", {}, rounded(share * used.length * width)));
  return section(
    "histogram",
    "Activations",
    "log count",
    element("div.bars", {}, bars),
    element("div.ticks", {}, ticks),
  );
}

function effectList(index, side) {
  const tokens = effectsOf(index, side);
  const largest = Math.max(...[0, 1].map((one) => Math.abs(effectsOf(index, one)[0].logit)));
  const [name, title] = side ? ["suppresses", "Suppresses"] : ["promotes", "Promotes"];
  return section(name, title, "", logitList(tokens, largest));
}

// How strongly a crosscoder's or a cross-layer latent writes to each of its sites.
function writes(index) {
  const norms = [...part(data.norms, index, data.sites.length).entries()].filter(([, norm]) => norm >= 0);
  const largest = Math.max(...norms.map(([, norm]) => norm));
  const items = norms.map(([site, norm]) =>
    element(
      "li",
      { "--size": norm / (largest || 1), title: data.sites[site] },
      element("span.chip", {}, element("bdi", {}, visible(data.sites[site]))),
      element("span.number", {}, rounded(norm)),
    ),
  );
  return section("writes", "Writes to", "norm", element("ol.effects", {}, items));
}

function comparison(index) {
  const kind = compared.kindNames[compared.kinds[index]];
  const figures = Object.entries(FIGURES).map(([figure, { title, meaning }]) =>
    fact(ratio(compared[figure][index]), title.toLowerCase(), meaning),
  );
  const rows = element("span", {}, `on ${whole(compared.rows)} ${compared.heldOut ? "held-out " : ""}rows`);
  return element("div.heading.comparison", {}, element("bdi.kind", {}, visible(kindLabel(kind))), figures, rows);
}

function nearest(index) {
  const { each, latents, cosines } = data.nearest;
  const items = range(index * each, (index + 1) * each).map((spot) => {
    const other = indexOfLatent.get(latents[spot]);
    const here = other !== undefined;
    return element(
      "a.neighbour",
      { href: here && linkTo(latents[spot]) },
      element("span.id", {}, nameOf(latents[spot])),
      here ? summary(other) : labelSummary(latents[spot]) ?? element("span.summary.faint", {}, "not on this page"),
      element("span.number", {}, cosines[spot].toFixed(2)),
    );
  });
  return section("nearest", data.isSet ? "Nearest in its layer" : "Nearest latents", "cosine", items);
}

function examplesOf(index) {
  if (!counts[index]) return element("p.empty", {}, "This latent fires on no row of the store.");
  const list = (places) => exampleList(places, peakOf(index));
  return [
    section("top", images ? "Top patches" : "Top examples", "", list(topPlaces(index))),
    section("spread", "Across its range", "one at random from each band", list(spreadPlaces(index))),
  ];
}

function showLatent(index) {
  const latent = data.latents[index];
  const heading = element(
    "div.heading",
    {},
    element("h2", {}, element("a", { href: linkTo(latent) }, `Latent ${nameOf(latent)}`)),
    fact(percent(densityOf(index)), "density"),
    fact(whole(counts[index]), counts[index] === 1 ? "row" : "rows"),
    counts[index] && fact(activation(peakOf(index)), "peak"),
  );
  const panels = [
    counts[index] && histogram(index),
    ...(effects ? [effectList(index, 0), effectList(index, 1)] : []),
    data.norms && writes(index),
    data.nearest.each && nearest(index),
  ];
  byId("detail").replaceChildren(
    heading,
    ...(labelOf(latent) ? [element("p.named", {}, element("bdi", {}, visible(labelOf(latent))))] : []),
    ...(compared ? [comparison(index)] : []),
    element("div.panels", {}, panels),
    element("div.examples", {}, examplesOf(index)),
  );
  alignPassages(byId("detail"));
}

function showAbsent(name) {
  const reason =
    latentNamed(name) === undefined
      ? `There is no latent ${name}: they go from ${nameOf(0)} to ${nameOf(data.starts.at(-1) - 1)}.`
      : `Latent ${name} is not on this page. Write one that has it with --latents ${name}.`;
  byId("detail").replaceChildren(element("p.empty", {}, reason));
}
