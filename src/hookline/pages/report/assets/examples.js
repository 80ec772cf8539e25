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
    text ? passage(tokensAt(place), peak) : element("bdi.origin", {}, origin(place)),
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

// A few tokens, labels or pictures that a latent fires on, short enough for a line in a list.
function labelSummary(latent) {
  const label = labelOf(latent);
  return label && element("span.summary", {}, element("bdi.named", { title: label }, visible(label)));
}

function summary(index) {
  if (labelOf(data.latents[index])) return labelSummary(data.latents[index]);
  if (!counts[index]) return element("span.summary.faint", {}, "never fires");
  const patches = images ? topPlaces(index).slice(0, 4).map(closeUp).filter(Boolean) : [];
  const signs = patches.length ? patches : firesOn(index).slice(0, 5).map(chip);
  if (signs.length) return element("span.summary", {}, signs);
  return element("span.summary.faint", {}, `${whole(counts[index])} rows`);
}
