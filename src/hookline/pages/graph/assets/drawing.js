// The picture: boxes as buttons, over edges as curves. Only the strongest edges are drawn, until
// the pointer or the selection lights those of one box.

const [SPARE_EDGES, MOST_EDGES, MAIN_BOXES] = [8, 150, 40];
const [MOST_LIT, FAINTEST_LIT] = [12, 0.02];
const SCROLL_BAR = 10;

// `weights` and `scores` are (boxes, boxes), with a row for each target.
const picture = { key: null, boxes: [], boxOf: new Map(), weights: null, scores: null, marked: [] };

function svgElement(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const survives = (node) => (state.onlyPinned ? isEnd(node) : isLeftAt(state.stop, node));

function makeBox(thing) {
  const members = membersOf(thing);
  const [lead] = members.toSorted(byImportance);
  return {
    thing,
    members,
    lead,
    kind: thing.kind ?? "group",
    caption: captionOf(thing),
    figure: thing.members ? String(members.length) : thing.kind === "logit" && percent(thing.probability),
    importance: sum(members.map((node) => node.importance)),
    isChosen: isPinned(lead) || state.names.has(lead),
  };
}

// Sum the edges between boxes. A node that pruning dropped and the reader kept has all of its own.
function joinBoxes(shown) {
  const count = picture.boxes.length;
  const [weights, scores] = [new Float32Array(count * count), new Float32Array(count * count)];
  const indices = shown.map((node) => picture.boxOf.get(node).index);
  const isExtra = shown.map((node) => state.onlyPinned || !survives(node));
  let kept = 0;
  shown.forEach((target, t) => {
    if (!hasInputs(target)) return;
    const scale = target.importance / (data.inputSizes[target.place] || 1);
    for (let s = 0; s < shown.length; s++) {
      const edge = edgeAt(target, shown[s]);
      const isLeft = (data.edgeStops[edge] >> state.stop) & 1;
      kept += isLeft;
      if (indices[t] === indices[s] || !(isLeft || isExtra[t] || isExtra[s])) continue;
      weights[indices[t] * count + indices[s]] += data.weights[edge];
      scores[indices[t] * count + indices[s]] += data.weights[edge] * scale;
    }
  });
  Object.assign(picture, { weights, scores: scores.map(Math.abs), kept });
}

// An edge is its place in `picture.weights`.
const endsOf = (edge) => [picture.boxes[edge % picture.boxes.length], picture.boxes[Math.floor(edge / picture.boxes.length)]];
const edgesInto = (box) => picture.boxes.map((other) => box.index * picture.boxes.length + other.index);
const edgesOutOf = (box) => picture.boxes.map((other) => other.index * picture.boxes.length + box.index);
const strongest = (edges, count) =>
  edges.filter((edge) => picture.scores[edge] > 0).sort((a, b) => picture.scores[b] - picture.scores[a]).slice(0, count);

function strongEdges() {
  const { boxes, scores } = picture;
  const count = Math.min(boxes.filter((box) => !isEnd(box)).length + SPARE_EDGES, MOST_EDGES);
  const least = scores.filter((score) => score > 0).sort().at(-count) ?? 0;
  const edges = new Set();
  scores.forEach((score, edge) => score > 0 && score >= least && edges.add(edge));
  // Each of the main boxes shows where it comes from and where it leads, however weakly.
  for (const box of boxes.filter((one) => !isEnd(one)).slice(0, MAIN_BOXES)) {
    for (const edge of [...strongest(edgesInto(box), 1), ...strongest(edgesOutOf(box), 1)]) edges.add(edge);
  }
  return strongest([...edges], Infinity);
}

// `edges` come with the strongest first, and that one is drawn last.
function curves(edges) {
  // One edge can outweigh all the others, which would then be too faint to compare.
  const full = picture.scores[edges[Math.floor(edges.length / 20)]];
  return edges.toReversed().map((edge) => {
    const [source, target] = endsOf(edge);
    const [from, to] = [source.y - (source.isDot ? 0 : 9), target.y + (target.isDot ? 0 : 9)];
    const bend = Math.max(Math.abs(from - to) * 0.45, 14);
    const size = Math.min(picture.scores[edge] / full, 1) ** 0.75;
    return svgElement("path", {
      class: picture.weights[edge] < 0 ? "lowers" : "raises",
      d: `M${source.x} ${from}C${source.x} ${from - bend} ${target.x} ${to + bend} ${target.x} ${to}`,
      style: `--size:${size.toFixed(3)}`,
      "data-source": source.lead.id,
      "data-target": target.lead.id,
    });
  });
}

function button(box, largest) {
  const { kind, lead, members, caption, figure } = box;
  const meaning = kind === "group" ? `Group of ${members.length}` : `${titleOf(lead)}, ${whereIs(lead)}`;
  const classes = [kind, box.isDot && "dot", lead === answer && "answer", isPinned(lead) && "pinned"];
  box.button = element(
    ["button.node", ...classes.filter(Boolean)].join("."),
    {
      "data-id": lead.id,
      tabindex: -1,
      title: kind === "error" ? meaning : `${caption}\n${meaning}`,
      "aria-label": `${caption}. ${meaning}`,
      "--x": `${box.x.toFixed(1)}px`,
      "--y": `${box.y.toFixed(1)}px`,
      "--width": `${box.width}px`,
      "--size": Math.min(Math.sqrt(box.importance / largest), 1).toFixed(2),
    },
    !box.isDot && [element("bdi", {}, caption), figure && element("small", {}, figure)],
  );
  return box.button;
}

function grid({ columns, rows }) {
  const bands = columns.map(({ left, width }) => element("i", { "--x": `${left}px`, "--width": `${width}px` }));
  const names = rows.flatMap(({ layer, y, bottom }) => [
    element("span", { "--y": `${y}px` }, `L${layer}`),
    element("hr", { "--y": `${Math.round(bottom)}px` }),
  ]);
  return [...bands, element("span", { "--y": `${MARGIN.top}px` }, "next"), ...names];
}

// Draws nothing again if only the selection has moved among the boxes, which keeps a click quick.
function draw() {
  const shown = nodes.filter((node) => survives(node) || isPinned(node) || node === state.selected);
  const { offsetWidth, offsetHeight } = byId("scroller");
  const choices = address().replace(/\b(node|in)=[^&]*&?/, "").replace(/&$/, "");
  const key = [choices, shown.map((node) => node.place), offsetWidth, offsetHeight].join();
  if (key === picture.key) return;

  const hadFocus = byId("nodes").contains(document.activeElement);
  const things = new Set(shown.map((node) => groupOf(node) ?? node));
  const boxes = [...things].map(makeBox).sort(byImportance);
  boxes.forEach((box, index) => (box.index = index));
  const boxOf = new Map(boxes.flatMap((box) => box.members.map((node) => [node, box])));
  Object.assign(picture, { key, boxes, boxOf });
  joinBoxes(shown);

  const sheet = layOut(boxes, offsetWidth, offsetHeight - SCROLL_BAR);
  const largest = boxes.find((box) => !isEnd(box) && box.kind !== "error")?.importance || 1;
  const edges = strongEdges();
  Object.assign(byId("sheet").style, { width: `${sheet.width}px`, height: `${sheet.height}px` });
  byId("grid").replaceChildren(...grid(sheet));
  byId("edges").replaceChildren(...curves(edges));
  byId("nodes").replaceChildren(...boxes.map((box) => button(box, largest)));
  byId("drawn").textContent = `the strongest ${counted(edges.length, "edge")} drawn`;
  if (hadFocus) entryBox().button.focus({ preventScroll: true });
}

const selectedBox = () => state.selected && picture.boxOf.get(membersOf(state.selected)[0]);
const entryBox = () => selectedBox() ?? picture.boxOf.get(answer);

// Bring out one box with its edges and neighbours, or with none given, the whole picture.
function light(box) {
  for (const { button } of picture.marked) button.classList.remove("near");
  const notable = (edge, _, [first]) => picture.scores[edge] >= FAINTEST_LIT * picture.scores[first];
  const both = box ? [edgesInto(box), edgesOutOf(box)].flatMap((edges) => strongest(edges, MOST_LIT).filter(notable)) : [];
  picture.marked = box ? [box, ...both.flatMap(endsOf)] : [];
  for (const { button } of picture.marked) button.classList.add("near");
  byId("lit").replaceChildren(...curves(strongest(both, Infinity)));
  byId("sheet").classList.toggle("lighting", Boolean(box));
}

function markSelected() {
  for (const old of byId("nodes").querySelectorAll("[tabindex='0']")) {
    old.tabIndex = -1;
    old.removeAttribute("aria-current");
  }
  entryBox().button.tabIndex = 0;
  selectedBox()?.button.setAttribute("aria-current", "true");
  light(selectedBox());
}
