// What the reader has chosen. All of it is in the address, so that a link shows the same view.

// `groups` is [{ name, members }], `names` maps a node to its name, and `selected` is a node or a group.
const state = {};

function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  // A link may be from another graph, so nodes that this one lacks are passed over.
  const listed = (ids) => [...new Set(ids.split(","))].flatMap((id) => nodeById.get(id) ?? []);
  const named = (key) =>
    fields.getAll(key).flatMap((field) => {
      const [, ids, name] = /^([^:]*):(.+)$/s.exec(field) ?? [];
      return name ? listed(ids).map((node) => [node, name]) : [];
    });
  const distance = (stop) => Math.abs(data.thresholds[stop] - Number(fields.get("keep")));
  const nearest = range(0, data.thresholds.length).reduce((a, b) => (distance(b) < distance(a) ? b : a));
  Object.assign(state, {
    stop: Number(fields.get("keep")) ? nearest : data.firstStop,
    onlyPinned: fields.get("only") === "pinned",
    pinned: new Set(listed(fields.get("pin") ?? "")),
    names: new Map(named("name")),
    groups: [],
  });
  for (const [node, name] of named("group")) joinGroup(node, name);
  state.selected = nodeById.get(fields.get("node")) ?? groupNamed(fields.get("in"));
}

function address() {
  const ids = (some) => [...some].map((node) => node.id).join(",");
  const text = (name) => encodeURIComponent(name.toWellFormed());
  const { stop, selected, pinned } = state;
  const fields = [
    stop !== data.firstStop && `keep=${data.thresholds[stop]}`,
    selected && (selected.members ? `in=${text(selected.name)}` : `node=${selected.id}`),
    state.onlyPinned && "only=pinned",
    pinned.size && `pin=${ids(pinned)}`,
    ...[...state.names].map(([node, name]) => `name=${node.id}:${text(name)}`),
    ...state.groups.map(({ name, members }) => `group=${ids(members)}:${text(name)}`),
  ];
  return `#${fields.filter(Boolean).join("&")}`;
}

const groupNamed = (name) => state.groups.find((group) => group.name === name);
const groupOf = (node) => state.groups.find((group) => group.members.includes(node));
const membersOf = (thing) => thing.members ?? [thing];
const isPinned = (node) => state.pinned.has(node) || Boolean(groupOf(node));

function captionOf(thing) {
  const name = thing.name ?? state.names.get(thing);
  return name ? visible(name) : ownCaption(thing);
}

// A node is in one group at most, and an empty name takes it out. Tokens and logits keep their rows.
function joinGroup(node, name) {
  if (isEnd(node)) return;
  for (const group of state.groups) group.members = group.members.filter((member) => member !== node);
  if (name && !groupNamed(name)) state.groups.push({ name, members: [] });
  groupNamed(name)?.members.push(node);
  state.groups = state.groups.filter((group) => group.members.length);
}

// Put a node with the selected node or group, and select their group.
function groupWithSelected(node) {
  const group = state.selected.members ? state.selected : groupOf(state.selected);
  const name = group?.name ?? range(1, state.groups.length + 2).map((n) => `Group ${n}`).find((one) => !groupNamed(one));
  for (const member of group ? [node] : [state.selected, node]) joinGroup(member, name);
  state.selected = groupNamed(name);
}

// A group that takes another's name joins it, and one that loses its name comes apart.
function rename(thing, name) {
  if (thing.members && name && !groupNamed(name)) thing.name = name;
  else if (thing.members) {
    for (const member of thing.members) joinGroup(member, name);
    state.selected = groupNamed(name);
  } else if (name) state.names.set(thing, name);
  else state.names.delete(thing);
}

function togglePin(node) {
  if (!state.pinned.delete(node)) state.pinned.add(node);
}
