// The panel for one node or group.

// [{ other, weight }] for every node or group that feeds `thing`, or that it feeds, largest first.
function neighbours(thing, side) {
  const members = membersOf(thing);
  const totals = new Map();
  for (const node of nodes) {
    if (members.includes(node)) continue;
    const weight = sum(members.map((member) => (side === "inputs" ? weightOf(member, node) : weightOf(node, member))));
    const other = groupOf(node) ?? node;
    if (weight) totals.set(other, (totals.get(other) ?? 0) + weight);
  }
  return [...totals].map(([other, weight]) => ({ other, weight })).sort((a, b) => Math.abs(b.weight) - Math.abs(a.weight));
}

function edgeList(thing, side, title, hint) {
  const all = neighbours(thing, side);
  const row = ({ other, weight }) => nodeRow(other, weight / Math.abs(all[0].weight), signed(weight));
  return all.length > 0 && section(side, title, hint, ...growingList(all, row));
}

// A text field that applies its value on Enter, or on being left.
function field(id, label, value, apply, attributes = {}) {
  const input = element("input", { id, value, placeholder: label, "aria-label": label, dir: "auto", autocomplete: "off", ...attributes });
  input.onchange = () => {
    apply(input.value.trim());
    // Redrawing what a click or a Tab is on its way to would swallow that click or Tab.
    const show = () => update({ panel: false });
    if (document.body.matches(":active")) addEventListener("click", show, { once: true });
    else show();
  };
  input.onkeydown = (event) => {
    if (event.isComposing || (event.key !== "Enter" && event.key !== "Escape")) return;
    event.preventDefault();
    if (event.key === "Escape") input.value = input.defaultValue;
    input.blur();
    update();
    entryBox().button.focus();
  };
  return input;
}

function action(id, text, act, attributes = {}) {
  const control = element("button.action", { id, ...attributes }, text);
  control.onclick = () => {
    act();
    update();
  };
  return control;
}

function controls(thing) {
  const name = field("name", "Name", thing.name ?? state.names.get(thing), (text) => rename(thing, text));
  if (thing.members) return [name, action("ungroup", "Ungroup", () => rename(thing, ""))];
  if (isEnd(thing)) return [name];
  return [
    name,
    field("group", "Group", groupOf(thing)?.name, (text) => joinGroup(thing, text), { list: "groups" }),
    element("datalist", { id: "groups" }, state.groups.map((group) => element("option", { value: group.name }))),
    action("pin", "Pin", () => togglePin(thing), { "aria-pressed": String(state.pinned.has(thing)) }),
  ];
}

function factsOf(thing) {
  const share = sum(membersOf(thing).map((node) => node.influence)) / (data.allInfluence || 1);
  if (thing.kind === "logit") return [fact(percent(thing.probability), "probability"), fact(signed(thing.value), "above the mean logit")];
  return [thing.kind === "feature" && fact(activation(thing.activation), "activation"), fact(percent(share), "of all influence")];
}

function ablationOf({ predicted, measured, probability }) {
  const change = (fall) => [fall < 0 ? "rises by " : "falls by ", element("b", {}, sized(fall))];
  return element(
    "p.ablation",
    {},
    ["Without it, the real logit of ", chip(answer.label), " ", ...change(measured)],
    ` (probability ${percent(probability)}). In the graph it `,
    change(predicted),
    ".",
  );
}

function detail(thing) {
  const isFeature = thing.kind === "feature";
  const close = action("close", "✕", () => (state.selected = undefined), { "aria-label": "Close" });
  const title = thing.members ? `Group of ${thing.members.length}` : titleOf(thing);
  const head = element(
    "div.head",
    {},
    element("h2", {}, title, isEnd(thing) && chip(thing.label), close),
    isFeature && thing.label && element("p.label", {}, element("bdi", {}, visible(thing.label))),
    !thing.members && element("p.faint", {}, whereIs(thing)),
    element("p.numbers", {}, factsOf(thing)),
    element("div.controls", {}, controls(thing)),
  );
  return [
    head,
    thing.kind === "error" && element("p.lead", {}, "What the transcoder misses of this MLP's output. The graph cannot say what caused it."),
    thing.ablation && ablationOf(thing.ablation),
    thing.members && section("members", "Members", "", thing.members.toSorted(byImportance).map((node) => nodeRow(node, 0))),
    isFeature && examples && exampleSection(examplesOf(thing)),
    edgeList(thing, "inputs", "Inputs", "what each adds to it"),
    edgeList(thing, "outputs", "Outputs", "what it adds to each"),
    isFeature && effects && effectSections([0, 1].map((side) => effectsOf(thing, side))),
  ];
}

function showPanel() {
  const [panel, focused] = [byId("detail"), document.activeElement];
  const hadFocus = panel.contains(focused);
  panel.replaceChildren(...(state.selected ? detail(state.selected) : overview()).filter(Boolean));
  alignPassages(panel);
  if (hadFocus) (byId(focused.id) ?? panel).focus({ preventScroll: true });
}
