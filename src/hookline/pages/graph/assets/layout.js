// Where each box goes: a column for each token, and a row for each layer. A box is a node or a group.
// The most influential boxes carry a caption, as many as fit, and the others are dots.

const MARGIN = { left: 44, right: 10, top: 24, bottom: 22 };
const ROOMY = { lane: 25, dot: 17 };
const DENSE = { lane: 12, dot: 11 };
const [WIDEST_CAPTION, MOST_CAPTIONS, MOST_ROOMY] = [128, 48, 400];
// Rows take this much of the height at most, so that edges can be followed between them.
const SHARE_FOR_ROWS = 0.8;
const MOST_ROWS_KEPT = 8;

const ruler = document.createElement("canvas").getContext("2d");
ruler.font = `500 12px ${getComputedStyle(document.body).fontFamily}`;
const textWidth = (text) => Math.ceil(Math.min(ruler.measureText(text).width, WIDEST_CAPTION));

function captionWidth({ kind, caption, figure }) {
  return textWidth(caption) + (figure ? textWidth(figure) + 5 : 0) + (kind === "token" ? 10 : 15);
}

// Where the logits are crowded, the least likely give up their probabilities.
function fitLogits(logits, room) {
  for (const box of logits.filter((one) => one.lead !== answer).reverse()) {
    if (sum(logits.map((one) => one.width + 6)) <= room) return;
    box.figure = "";
    box.width = captionWidth(box);
  }
}

// Deal boxes out to lanes, each to the one that is shortest so far.
function deal(boxes, count) {
  const lanes = range(0, Math.min(count, boxes.length)).map(() => ({ boxes: [], width: 0 }));
  for (const box of boxes) {
    const lane = lanes.reduce((a, b) => (b.width < a.width ? b : a));
    lane.boxes.push(box);
    lane.width += box.width + 3;
  }
  return lanes;
}

const widthIn = (boxes, lanes) => Math.max(0, ...deal(boxes, lanes).map((lane) => lane.width));

// The lanes of each row and the width of each column, with the first `captions` of `ranked` captioned.
function measure(cells, ranked, captions, size, floors, height) {
  ranked.forEach((box, rank) => {
    box.isDot = rank >= captions || (box.kind === "error" && !box.isChosen);
    box.width = box.isDot ? size.dot - 3 : (box.captionWidth ??= captionWidth(box));
  });
  const lanes = cells.map(() => 1);
  const loads = cells.map((row) => Math.max(...row.map((cell) => sum(cell.map((box) => box.width)))));
  for (let spare = Math.floor((height * SHARE_FOR_ROWS) / size.lane) - cells.length; spare > 0; spare--) {
    const canSplit = (row) => cells[row].some((cell) => cell.length > lanes[row]);
    const [fullest] = range(0, cells.length).filter(canSplit).sort((a, b) => loads[b] / lanes[b] - loads[a] / lanes[a]);
    if (fullest === undefined) break;
    lanes[fullest]++;
  }
  const widths = floors.map((floor, column) => Math.max(floor, ...cells.map((row, layer) => widthIn(row[column], lanes[layer]))));
  return { lanes, widths, size };
}

function fit(cells, inner, floors, width, height) {
  const claim = (box) => (box.isChosen ? 2 : box.kind === "error" ? 0 : 1);
  const ranked = inner.toSorted((a, b) => claim(b) - claim(a));
  const chosen = ranked.filter((box) => box.isChosen).length;
  // A long prompt scrolls sideways in any case, so it may as well have some captions.
  const room = sum(floors) > width - 160 ? sum(measure(cells, ranked, 0, ROOMY, floors, height).widths) + 420 : width;
  const most = Math.min(ranked.length, Math.max(MOST_CAPTIONS, chosen));
  for (let captions = most; captions >= chosen && ranked.length <= MOST_ROOMY; captions--) {
    const plan = measure(cells, ranked, captions, ROOMY, floors, height);
    if (sum(plan.widths) <= room) return plan;
  }
  return measure(cells, ranked, chosen, chosen ? ROOMY : DENSE, floors, height);
}

// Gives each box its `x`, `y`, `width` and `isDot`. They come with the most important first.
function layOut(boxes, viewWidth, viewHeight) {
  for (const box of boxes.filter(isEnd)) box.width = captionWidth(box);
  const [tokens, logits] = ["token", "logit"].map((kind) => boxes.filter((box) => box.kind === kind));
  const inner = boxes.filter((box) => !isEnd(box));
  // A deep model has no room for its empty layers.
  const isShown = (layer) => data.layers <= MOST_ROWS_KEPT || inner.some((box) => box.lead.layer === layer);
  const layers = range(0, data.layers).filter(isShown);
  const cells = layers.map(() => data.tokens.map(() => []));
  for (const box of inner) cells[layers.indexOf(box.lead.layer)][box.lead.position].push(box);
  const floors = data.tokens.map((text) => textWidth(tokenText(text)) + 13);
  for (const box of tokens) floors[box.lead.position] = box.width + 3;

  const room = viewWidth - MARGIN.left - MARGIN.right;
  const between = viewHeight - MARGIN.top - MARGIN.bottom - 2 * ROOMY.lane;
  fitLogits(logits, room);
  const { lanes, widths, size } = fit(cells, inner, floors, room, between);

  // Spare width goes mostly to the busy columns, where edges would otherwise lie on one another.
  const spare = Math.max(Math.max(room, sum(logits.map((box) => box.width + 6))) - sum(widths), 0);
  const claims = data.tokens.map((_, column) => 1 + sum(cells.map((row) => row[column].length)));
  let right = MARGIN.left;
  const columns = widths.map((least, column) => {
    const width = least + (spare * claims[column]) / sum(claims);
    return { left: (right += width) - width, width };
  });

  const dealt = cells.map((row, layer) =>
    row.map((cell, column) => {
      const enough = range(1, lanes[layer]).find((count) => widthIn(cell, count) <= columns[column].width);
      return deal(cell, enough ?? lanes[layer]);
    }),
  );
  const heights = dealt.map((row) => Math.max(0.6, ...row.map((cell) => cell.length)) * size.lane);
  const gap = Math.max((between + ROOMY.lane - sum(heights)) / (layers.length + 1), 3);
  const height = Math.round(MARGIN.top + MARGIN.bottom + ROOMY.lane + sum(heights) + gap * (layers.length + 1));
  let floor = height - MARGIN.bottom - ROOMY.lane / 2;
  const rows = dealt.map((row, layer) => {
    const y = (floor -= gap + heights[layer]) + heights[layer] / 2;
    row.forEach((cell, column) =>
      cell.forEach((lane, n) => spread(lane, columns[column], y + (n - (cell.length - 1) / 2) * size.lane, layer + n)),
    );
    return { layer: layers[layer], y, bottom: y + (heights[layer] + gap) / 2 };
  });

  for (const box of tokens) {
    const { left, width } = columns[box.lead.position];
    Object.assign(box, { x: left + width / 2, y: height - MARGIN.bottom });
  }
  // The answer stands over the last token, with the other logits to its left.
  let edge = Math.min(right, columns.at(-1).left + (columns.at(-1).width + logits[0].width) / 2);
  edge = Math.max(edge, MARGIN.left + sum(logits.map((box) => box.width + 6)));
  for (const box of logits.toSorted((a, b) => a.lead.place - b.lead.place)) {
    Object.assign(box, { x: edge - box.width / 2, y: MARGIN.top });
    edge -= box.width + 6;
  }
  return { width: Math.floor(right + MARGIN.right), height, columns, rows };
}

// Space a lane's boxes across their column. Each `turn` leans another way, or the edges that skip a
// layer would run behind that layer's boxes.
function spread(lane, column, y, turn) {
  const space = (column.width - lane.width) / lane.boxes.length;
  let left = column.left + space * [0.5, 0.15, 0.85, 0.3, 0.7][turn % 5];
  for (const box of lane.boxes) {
    Object.assign(box, { x: left + (box.width + 3) / 2, y });
    left += box.width + 3 + space;
  }
}
