// Text in which each token is coloured by a latent's activation.

// Where a character spans several tokens only the last has text, so the others join that one.
function wholeCharacters(tokens) {
  const pieces = [{ text: "", values: [], focus: false }];
  for (const { text, value, focus } of tokens) {
    const last = pieces.at(-1);
    if (value !== undefined) last.values.push(value);
    last.focus ||= focus;
    if ((last.text = text)) pieces.push({ text: "", values: [], focus: false });
  }
  return pieces.slice(0, -1);
}

// `pieces` is [{ text, values, focus }]: whole characters, with the value of each token in them.
function passage(pieces, peak) {
  const tokens = pieces.map(({ text, values, focus }) => {
    const recorded = values.filter((value) => !Number.isNaN(value));
    const title = recorded.map((value) => rounded(value, 4)).join(", ") || "not in the store";
    const heat = Math.max(0, ...recorded) / peak;
    const attributes = { title: values.length > 0 && title, "--heat": heat > 0 && heat };
    const tag = focus ? "mark" : text.trim() ? "span" : "span.blank";
    return element(tag, attributes, visible(text));
  });
  // The line is one run of text, so that right-to-left scripts keep their order and their joins.
  return element("div.passage", {}, element("p", { dir: "auto" }, tokens));
}

// Slide each passage until its own token stands in line with the others.
function alignPassages(container) {
  const marks = [...container.querySelectorAll("mark")];
  const offsets = marks.map((mark) => mark.offsetLeft);
  marks.forEach((mark, i) => mark.parentNode.style.setProperty("--focus", `${offsets[i]}px`));
}
