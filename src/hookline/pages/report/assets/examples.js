// An example as a passage, a picture or a plain row, whichever the store allows.

function origin(place) {
  const parts = [
    `row ${whole(data.rows[place])}`,
    data.documents && `document ${whole(data.documents[place])}`,
    data.positions && `position ${whole(data.positions[place])}`,
    labelAt(place),
    roleAt(place),
    sourceAt(place),
  ];
  return parts.filter(Boolean).join(" · ");
}

function passage(place, peak) {
  const tokens = tokensAt(place).map(({ text, values, focus }) => {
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

function picture(place) {
  const content = images.pictures[data.documents[place]];
  return content && element("img", { src: `data:image/jpeg;base64,${content}`, alt: fileAt(place) });
}

// The patch's place, in shares of the image, as CSS variables. A class token or pooled row has none.
function patchOf(place) {
  const box = data.positions && images.boxes[data.positions[place]];
  if (!box) return null;
  const [left, top, right, bottom] = box.map((edge, i) => edge / images.size[i % 2]);
  return { "--x": left, "--y": top, "--w": right - left, "--h": bottom - top };
}

function closeUp(place) {
  const [image, patch] = [picture(place), patchOf(place)];
  return image && element(patch ? "span.close-up.patched" : "span.close-up", patch ?? {}, image);
}

function tile(place, peak) {
  const [image, patch, value] = [picture(place), patchOf(place), data.values[place]];
  const shown = image
    ? [image, patch && element("span.patch", patch), patch && closeUp(place)]
    : element("span.faint", {}, "no image");
  return element(
    "figure.example",
    { title: origin(place), "data-row": data.rows[place] },
    element("div.frame", { "--shape": images.size.join("/") }, shown),
    element(
      "figcaption",
      {},
      element("span.value", { "--heat": value / peak }, activation(value)),
      element("bdi", {}, visible(fileAt(place))),
    ),
  );
}

function line(place, peak) {
  const value = data.values[place];
  const row = element(
    "div.example",
    { "data-row": data.rows[place] },
    element("span.value", { title: origin(place), "--heat": value / peak }, activation(value)),
    text ? passage(place, peak) : element("bdi.origin", {}, origin(place)),
  );
  const tags = [labelAt(place), roleAt(place)].filter((tag) => tag !== undefined);
  if (text && tags.length) row.append(element("span.label", {}, tags.map((tag) => chip(tag))));
  if (text) row.onclick = () => getSelection().isCollapsed && row.classList.toggle("open");
  return row;
}

function exampleList(places, peak) {
  if (images) return element("div.tiles", {}, places.map((place) => tile(place, peak)));
  return element("div.lines", {}, places.map((place) => line(place, peak)));
}
