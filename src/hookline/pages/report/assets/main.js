// The address says which latent is shown, so that links, bookmarks and the back button work.

function linkedLatent() {
  return /^#(?:latent=)?((?:\d+\/)?\d+)$/.exec(location.hash)?.[1];
}

function followAddress() {
  const strongest = () => everyIndex.reduce((a, b) => (peakOf(b) > peakOf(a) ? b : a));
  const name = linkedLatent() ?? data.first ?? nameOf(data.latents[strongest()]);
  view.selected = indexOfLatent.get(latentNamed(name));
  if (view.selected === undefined) showAbsent(name);
  else showLatent(view.selected);
  revealSelected();
}

function select(place) {
  const index = view.shown[place];
  if (index !== undefined) location.replace(linkTo(data.latents[index]));
}

function onKey(event) {
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  const typing = event.target === byId("search");
  // The arrow keys also step through a filter's own values.
  if (step && event.target.matches("select, [type=number]")) return;
  if (step && event.target.closest("nav")) select(view.shown.indexOf(view.selected) + step);
  else if (event.key === "Enter" && typing) select(0);
  else if (event.key === "/" && !typing) byId("search").focus();
  else return;
  event.preventDefault();
}

byId("finder").oninput = () => updateList({ scope: null });
byId("list").onscroll = drawRows;
// A clicked row is redrawn, so the list itself holds the focus for the arrow keys.
byId("list").onclick = () => byId("list").focus({ preventScroll: true });
byId("columns").onclick = ({ target: { dataset: { sort } } }) => {
  if (sort) updateList({ sort, falling: sort === view.sort ? !view.falling : sort !== "latent" });
};
addEventListener("keydown", onKey);
addEventListener("resize", drawRows);
addEventListener("hashchange", () => {
  followAddress();
  if (byId("detail").getBoundingClientRect().top < 0) byId("detail").scrollIntoView();
});

updateList({});
followAddress();
if (linkedLatent()) byId("detail").scrollIntoView();
// Build the search's indexes before anyone types.
for (const [, matches] of SCOPES) globalThis.requestIdleCallback?.(() => matches(0, ""));
