// The heading, and the panel while nothing is selected: the way in, the validation and the keys.

const [FIRST_ROWS, MORE_ROWS] = [5, 25];
const SCORES = {
  replacement: "The share of the influence on the logits that starts at tokens, and not at errors",
  completeness: "The share of the nodes' inputs that is not error, weighted by their influence",
};
const KEYS = [
  ["← ↑ → ↓", "move between nodes"],
  ["P", "pin, so that pruning keeps it"],
  ["N", "name"],
  ["G", "group; or shift-click another node"],
  ["O", "show only what is pinned"],
  ["[ ]", "fewer or more nodes"],
  ["Esc", "back to this panel"],
];

function showHeading() {
  byId("prompt").firstChild.textContent = visible(data.prompt);
  byId("answer").append(element("bdi", {}, captionOf(answer)));
  const scores = Object.entries(SCORES).map(([name, title]) =>
    element("div", { title }, element("dt", {}, name), element("dd", {}, ratio(data.scores[name] ?? NaN))),
  );
  byId("scores").append(...scores);
  const guesses = [examples && "“x” fires on x", effects && "→ x promotes x"];
  byId("captions").textContent = guesses.filter(Boolean).join(", ");
}

// A line in a list, which selects its node or group. `size`, from -1 to 1, draws a bar behind it.
function nodeRow(thing, size, ...numbers) {
  const [lead] = membersOf(thing);
  const place = thing.members ? "group" : isEnd(lead) ? "" : `${lead.latent ?? `L${lead.layer}`} on ${tokenText(data.tokens[lead.position])}`;
  const isDrawn = picture.boxOf.has(lead);
  const row = element(
    `button.line.${size < 0 ? "lowers" : "raises"}${isDrawn ? "" : ".pruned"}`,
    { "data-id": lead.id, "--size": Math.abs(size), title: isDrawn ? captionOf(thing) : "Pruned from the picture" },
    element(`i.key.${thing.kind ?? "group"}`, {}),
    element("bdi.caption", {}, captionOf(thing)),
    element("bdi.place", {}, place.replace(`${captionOf(thing)} `, "")),
    numbers.map((number) => element("span.number", {}, number)),
  );
  row.onclick = () => select(thing);
  row.onpointerenter = () => light(picture.boxOf.get(lead) ?? selectedBox());
  row.onpointerleave = () => light(selectedBox());
  return row;
}

// The first few of `items` as rows, and a button that adds more.
function growingList(items, rowOf) {
  const list = element("div", {}, items.slice(0, FIRST_ROWS).map(rowOf));
  const more = element("button.more", {}, `More of ${whole(items.length)}`);
  more.onclick = () => {
    const added = items.slice(list.children.length, list.children.length + MORE_ROWS).map(rowOf);
    list.append(...added);
    added[0].focus({ preventScroll: true });
    more.hidden = list.children.length === items.length;
  };
  return [list, items.length > FIRST_ROWS && more];
}

// Measured effects against predicted ones, on one scale, so that agreement is the diagonal.
function scatter(ablations) {
  const values = ablations.flatMap(({ predicted, measured }) => [predicted, measured]);
  const [low, high] = [Math.min(0, ...values), Math.max(0, ...values)];
  const at = (value) => 22 + (104 * (value - low)) / (high - low || 1);
  const [x, y] = [at, (value) => 134 - at(value)];
  const points = ablations.map(({ node, predicted, measured }) => {
    const name = nodeById.has(node) ? captionOf(nodeById.get(node)) : node;
    const hint = svgElement("title", {}, `${name}: predicted ${signed(predicted)}, measured ${signed(measured)}`);
    return svgElement("circle", { cx: x(predicted), cy: y(measured), r: 3.2 }, hint);
  });
  return svgElement(
    "svg",
    { id: "scatter", viewBox: "0 0 134 134", role: "img", "aria-label": "Measured against predicted effects" },
    svgElement("path", { class: "zero", d: `M16 ${y(0)}H132M${x(0)} 2V118` }),
    svgElement("path", { class: "same", d: "M16 118L132 2" }),
    svgElement("text", { x: 74, y: 131 }, "predicted"),
    svgElement("text", { transform: "translate(10 60) rotate(-90)" }, "measured"),
    ...points,
  );
}

function validationSection() {
  if (!validation) {
    const advice = "This graph is a prediction. Call graph.validate() before saving to test it on the real model.";
    return section("validation", "Validation", "", element("p.faint", {}, advice));
  }
  const { ablations, pearson, spearman, same_sign } = validation;
  const figures = element(
    "div",
    {},
    element("p.faint", {}, `${counted(ablations.length, "feature")}, each set to zero in the real model.`),
    fact(ratio(pearson ?? NaN), "correlation", "Pearson's"),
    fact(ratio(spearman ?? NaN), "rank correlation", "Spearman's"),
    same_sign !== null && fact(percent(same_sign), "with the right sign"),
  );
  const rows = growingList(
    ablations.filter(({ node }) => nodeById.has(node)),
    ({ node, predicted, measured }) => nodeRow(nodeById.get(node), 0, signed(predicted), signed(measured)),
  );
  const head = element(
    "div.line.head",
    {},
    element("span.place", {}, "Fall in the logit of ", chip(answer.label)),
    ["graph", "model"].map((name) => element("span.number", {}, name)),
  );
  return section("validation", "Validation", "", element("div.agreement", {}, scatter(ablations), figures), head, rows);
}

function overview() {
  const chosen = [...state.groups, ...[...state.pinned].filter((node) => !groupOf(node))];
  const lead = element(
    "p.lead",
    {},
    "The model gives ",
    chip(answer.label),
    ` a probability of ${percent(answer.probability)}. Read upward to see why, from the prompt through each layer's features. Click a node for its inputs and outputs.`,
  );
  const keys = KEYS.flatMap(([key, does]) => [element("dt", {}, key.split(" ").map((one) => element("kbd", {}, one))), element("dd", {}, does)]);
  return [
    lead,
    chosen.length > 0 && section("chosen", "Pinned", "kept in this page's address", chosen.map((thing) => nodeRow(thing, 0))),
    validationSection(),
    section("keys", "Keys", "", element("dl", {}, keys)),
  ];
}
