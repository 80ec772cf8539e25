// What narrows the list besides the search: a set's layer, or a crosscoder's kind and figures.

const CHOICES = compared
  ? { all: "All kinds", names: compared.kindNames.map(kindLabel), of: (index) => compared.kinds[index] }
  : data.isSet && { all: "All layers", names: data.sites, of: (index) => layerOf(data.latents[index]) };

// Adds the controls to the page, and gives a test of whether a latent passes them all.
function addFilters() {
  if (!CHOICES) return () => true;
  const sizes = CHOICES.names.map(() => 0);
  for (const index of everyIndex) sizes[CHOICES.of(index)]++;
  const choice = element(
    "select",
    { id: "choice", "aria-label": compared ? "Kind" : "Layer" },
    element("option", { value: "" }, CHOICES.all),
    CHOICES.names.map((name, value) =>
      element("option", { value, disabled: !sizes[value] }, `${visible(name)} (${whole(sizes[value])})`),
    ),
  );
  byId("search").after(choice);

  const bounds = Object.entries(FIGURES).map(([figure, { title }]) => {
    const [low, high] = ["from", "to"].map((end) =>
      element("input", { type: "number", step: "any", placeholder: end, "aria-label": `${title} ${end}` }),
    );
    byId("bounds").append(element("div", {}, element("span", {}, title), low, high));
    return { values: compared[figure], low, high };
  });

  // A figure that is not defined is NaN, which is within no bound.
  const within = (value, low, high) =>
    (low === "" || value >= Math.fround(low)) && (high === "" || value <= Math.fround(high));
  return (index) =>
    (choice.value === "" || CHOICES.of(index) === Number(choice.value)) &&
    bounds.every(({ values, low, high }) => within(values[index], low.value, high.value));
}

const passesFilters = addFilters();
