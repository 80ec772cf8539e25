// Everything about one latent.

function section(name, title, hint, ...content) {
  const heading = element("h3", {}, title, hint && element("small", {}, hint));
  return element(`section.${name}`, {}, heading, ...content);
}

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
  const items = tokens.map(({ text, logit }) =>
    element(
      "li",
      { "--size": Math.abs(logit) / (largest || 1) },
      chip(text),
      element("span.number", {}, (logit < 0 ? "−" : "+") + Math.abs(logit).toFixed(2)),
    ),
  );
  const [name, title] = side ? ["suppresses", "Suppresses"] : ["promotes", "Promotes"];
  const hint = "The direction's direct effect on the next token's logits, without later layers";
  return section(name, title, "", element("ol.effects", { title: hint }, items));
}

function nearest(index) {
  const { each, latents, cosines } = data.nearest;
  const items = range(index * each, (index + 1) * each).map((spot) => {
    const other = indexOfLatent.get(latents[spot]);
    const here = other !== undefined;
    return element(
      "a.neighbour",
      { href: here && linkTo(latents[spot]) },
      element("span.id", {}, String(latents[spot])),
      here ? summary(other) : element("span.summary.faint", {}, "not on this page"),
      element("span.number", {}, cosines[spot].toFixed(2)),
    );
  });
  return section("nearest", "Nearest latents", "cosine", items);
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
  const fact = (value, meaning) => element("span", {}, element("b", {}, value), ` ${meaning}`);
  const heading = element(
    "div.heading",
    {},
    element("h2", {}, element("a", { href: linkTo(latent) }, `Latent ${latent}`)),
    fact(percent(densityOf(index)), "density"),
    fact(whole(counts[index]), counts[index] === 1 ? "row" : "rows"),
    counts[index] && fact(activation(peakOf(index)), "peak"),
  );
  const panels = [
    counts[index] && histogram(index),
    ...(effects ? [effectList(index, 0), effectList(index, 1)] : []),
    data.nearest.each && nearest(index),
  ];
  byId("detail").replaceChildren(
    heading,
    element("div.panels", {}, panels),
    element("div.examples", {}, examplesOf(index)),
  );
  alignPassages(byId("detail"));
}

function showAbsent(latent) {
  const reason =
    latent < data.total
      ? `Latent ${latent} is not on this page. Write one that has it with --latents ${latent}.`
      : `There is no latent ${latent}: this SAE has ${whole(data.total)}.`;
  byId("detail").replaceChildren(element("p.empty", {}, reason));
}
