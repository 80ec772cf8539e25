// The list of latents. Only the rows in view exist, which keeps it quick at any length.

const ROW_HEIGHT = 36;
const SPARE_ROWS = 8;
const SORT_KEYS = { latent: (index) => index, density: (index) => counts[index], peak: peakOf };
for (const figure in FIGURES) SORT_KEYS[figure] = (index) => compared[figure][index];

const view = { sort: "latent", falling: false, scope: null, shown: [], selected: undefined };

function listRow(index, place) {
  return element(
    "a.row",
    {
      href: linkTo(data.latents[index]),
      tabindex: -1,
      "aria-current": index === view.selected,
      "--top": `${place * ROW_HEIGHT}px`,
    },
    element("span.id", {}, nameOf(data.latents[index])),
    summary(index),
    element("span.number", {}, percent(densityOf(index))),
    element("span.number", {}, counts[index] ? activation(peakOf(index)) : "–"),
    Object.keys(FIGURES).map((figure) => element(`span.number.${figure}`, {}, ratio(compared[figure][index]))),
  );
}

function drawRows() {
  const { scrollTop, clientHeight } = byId("list");
  const first = Math.max(Math.floor(scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
  const stop = Math.ceil((scrollTop + clientHeight) / ROW_HEIGHT) + SPARE_ROWS;
  const rows = view.shown.slice(first, stop).map((index, i) => listRow(index, first + i));
  byId("rows").replaceChildren(...rows);
}

function revealSelected() {
  const list = byId("list");
  const top = view.shown.indexOf(view.selected) * ROW_HEIGHT;
  const hidden = top < list.scrollTop || top + ROW_HEIGHT > list.scrollTop + list.clientHeight;
  if (top >= 0 && hidden) list.scrollTop = top - 3 * ROW_HEIGHT;
  drawRows();
}

// The latents that pass the filters and match the search, and a button for each scope in which some do.
function search() {
  const query = byId("search").value.trim().toLowerCase();
  const passing = everyIndex.filter(passesFilters);
  const of = passing.length < everyIndex.length ? `${whole(passing.length)} of ` : "";
  if (!query) return [passing, [`${of}${whole(everyIndex.length)} latents`]];
  const found = new Map();
  for (const [scope, matches] of SCOPES) {
    const indices = passing.filter((index) => matches(index, query));
    if (indices.length) found.set(scope, indices);
  }
  if (!found.size) return [[], ["No latent matches"]];
  const chosen = found.has(view.scope) ? view.scope : found.keys().next().value;
  const buttons = [...found].map(([scope, { length }]) => {
    const count = element("b", {}, whole(length));
    const button = element("button", { "aria-pressed": String(scope === chosen) }, `${scope} `, count);
    button.onclick = () => updateList({ scope });
    return button;
  });
  return [found.get(chosen), buttons];
}

function updateList(changes) {
  Object.assign(view, changes);
  const [indices, status] = search();
  const [key, sign] = [SORT_KEYS[view.sort], view.falling ? -1 : 1];
  // A figure that is not defined comes last in either order.
  const lacks = (index) => Number.isNaN(key(index));
  view.shown = indices.toSorted((a, b) => lacks(a) - lacks(b) || sign * (key(a) - key(b)));
  for (const button of byId("columns").querySelectorAll("button")) {
    const arrow = view.falling ? "↓" : "↑";
    button.dataset.arrow = button.dataset.sort === view.sort ? arrow : "";
  }
  byId("scopes").replaceChildren(...status);
  byId("rows").style.height = `${view.shown.length * ROW_HEIGHT}px`;
  byId("list").scrollTop = 0;
  drawRows();
}
