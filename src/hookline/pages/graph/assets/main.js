// What the reader does changes `state`, and `update` shows it and puts it in the address.

const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

function showTools() {
  const threshold = data.thresholds[state.stop];
  const left = (kind) => counted(nodes.filter((node) => node.kind === kind && isLeftAt(state.stop, node)).length, kind);
  const share = `${rounded(100 * threshold)}% of the influence`;
  const pinned = nodes.filter(isPinned).length;
  Object.assign(byId("keep"), { max: data.thresholds.length - 1, value: state.stop, disabled: state.onlyPinned });
  byId("keep").setAttribute("aria-valuetext", share);
  byId("kept").textContent = state.onlyPinned ? "" : `${share}: ${left("feature")}, ${left("error")}, ${counted(picture.kept, "edge")}`;
  byId("kept").title = `graph.prune(${threshold}, ${data.edgeThreshold})`;
  byId("only").textContent = `Only pinned (${pinned})`;
  byId("only").disabled = !pinned && !state.onlyPinned;
  byId("only").setAttribute("aria-pressed", state.onlyPinned);
}

function update({ panel = true } = {}) {
  draw();
  markSelected();
  showTools();
  if (panel) showPanel();
  if (address() !== (location.hash || "#")) history.replaceState(null, "", address());
}

function select(thing) {
  // A group may have come apart since its button was drawn.
  state.selected = thing?.members ? groupNamed(thing.name) : thing;
  update();
  byId("detail").scrollTop = 0;
  selectedBox()?.button.scrollIntoView({ block: "nearest", inline: "nearest" });
}

// Go to the nearest box in a direction. Sideways that is within the row, if the row has more.
function step([dx, dy]) {
  const from = entryBox();
  const along = (box) => (box.x - from.x) * dx + (box.y - from.y) * dy;
  const across = (box) => Math.abs((box.x - from.x) * dy + (box.y - from.y) * dx);
  const cost = (box) => (dx ? along(box) + 1000 * across(box) : 1000 * Math.round(along(box)) + across(box));
  const [next] = picture.boxes.filter((box) => along(box) > 1).sort((a, b) => cost(a) - cost(b));
  select(((state.selected && next) || from).thing);
  entryBox().button.focus();
}

function change(changes) {
  Object.assign(state, changes);
  update();
}

const slide = (by) => change({ stop: Math.min(Math.max(state.stop + by, 0), data.thresholds.length - 1) });
const SHORTCUTS = {
  p: () => byId("pin")?.click(),
  n: () => byId("name")?.select(),
  g: () => byId("group")?.select(),
  o: () => byId("only").click(),
  "[": () => slide(-1),
  "]": () => slide(1),
  escape: () => select(undefined),
};

function onKey(event) {
  if (event.ctrlKey !== event.altKey || event.metaKey || event.target.matches("input:not(#keep)")) return;
  const [direction, shortcut] = [DIRECTIONS[event.key], SHORTCUTS[event.key.toLowerCase()]];
  // The slider and the panel have their own uses for the arrow keys.
  if (direction && !event.target.closest("#keep, #detail")) step(direction);
  else if (shortcut) shortcut();
  else return;
  event.preventDefault();
}

const boxAt = ({ target }) => picture.boxOf.get(nodeById.get(target.closest(".node")?.dataset.id));

byId("sheet").onclick = (event) => {
  const box = boxAt(event);
  const canJoin = box && state.selected && box !== selectedBox() && !isEnd(box) && !isEnd(state.selected);
  if (!event.shiftKey || !canJoin) return select(box?.thing);
  box.members.forEach(groupWithSelected);
  update();
};
byId("nodes").onpointerover = (event) => light(boxAt(event) ?? selectedBox());
byId("nodes").onpointerout = () => light(selectedBox());
byId("scroller").onscroll = ({ target }) => byId("grid").style.setProperty("--scrolled", `${target.scrollLeft}px`);
byId("keep").oninput = () => change({ stop: byId("keep").valueAsNumber });
byId("only").onclick = () => change({ onlyPinned: !state.onlyPinned });
addEventListener("keydown", onKey);
addEventListener("resize", () => update({ panel: false }));
addEventListener("hashchange", () => {
  readAddress();
  update();
});

readAddress();
showHeading();
update();
// A long prompt's circuit is mostly at its end.
byId("scroller").scrollLeft = byId("scroller").scrollWidth;
