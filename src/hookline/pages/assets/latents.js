// What a prompt's page and a graph's page say of one latent.

// The examples of the `index`-th latent, from `packed_examples`.
function unpackExamples(examples, index) {
  return range(examples.firsts[index], examples.firsts[index + 1]).map((one) => {
    const spots = range(examples.starts[one], examples.starts[one + 1]);
    const tokens = spots.map((spot, place) => ({
      text: examples.pieces[examples.tape[spot]],
      value: examples.focus[one] < 0 ? undefined : examples.values[spot],
      focus: place === examples.focus[one],
    }));
    return { row: examples.rows[one], peak: examples.peaks[one], tokens: wholeCharacters(tokens) };
  });
}

function exampleSection(found) {
  const lines = found.map(({ row, peak, tokens }) => {
    const value = element("span.value", { title: `row ${whole(row)}`, "--heat": peak / found[0].peak }, activation(peak));
    const line = element("div.example", { "data-row": row }, value, passage(tokens, found[0].peak));
    line.onclick = () => getSelection().isCollapsed && line.classList.toggle("open");
    return line;
  });
  const none = element("p.faint", {}, "It fires on no row of the store.");
  return section("top", "Top examples", "", lines.length ? element("div.lines", {}, lines) : none);
}

// `sides` has the promoted tokens and the suppressed ones.
function effectSections(sides) {
  const largest = Math.max(...sides.map(([first]) => Math.abs(first.logit)));
  const lists = sides.map((tokens) => logitList(tokens, largest));
  return element("div.pair", {}, section("promotes", "Promotes", "", lists[0]), section("suppresses", "Suppresses", "", lists[1]));
}
