// Small pieces of the page. Text only ever enters it as text nodes, never as markup.

const byId = (id) => document.getElementById(id);

// element("a.row.wide", { href }, child, ...). Names that start with "--" are CSS variables.
function element(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value === undefined || value === false) continue;
    if (name.startsWith("--")) node.style.setProperty(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children.flat().filter(Boolean));
  return node;
}

const whole = (count) => count.toLocaleString("en");
const rounded = (value, digits = 3) => String(Number(value.toPrecision(digits)));
const activation = (value) => (value >= 100 && value < 1e6 ? value.toFixed(0) : value.toPrecision(3));
const percent = (share) => `${rounded(100 * share, 2)}%`;
const linkTo = (latent) => `#latent=${nameOf(latent)}`;

function ratio(value) {
  if (!Number.isFinite(value)) return "–";
  const digits = Math.abs(value) < 100 ? Math.abs(value).toFixed(2) : Math.abs(value).toExponential(0);
  return (value < 0 && Number(digits) ? "−" : "") + digits;
}

// Show line ends, controls and direction overrides as signs, or they would break or reorder a line.
function visible(string) {
  const escape = (sign) => `\\u${sign.charCodeAt(0).toString(16).padStart(4, "0")}`;
  const marked = string.replace(/\r?\n/g, "↵").replaceAll("\t", "⇥");
  return marked.replace(/[\0-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]/g, escape);
}

function chip(string) {
  const shown = string.trim() ? visible(string) : visible(string).replaceAll(" ", "␣");
  return element("bdi.chip", { title: JSON.stringify(string) }, shown);
}

// A few tokens, labels or pictures that a latent fires on, short enough for a line in a list.
function summary(index) {
  if (!counts[index]) return element("span.summary.faint", {}, "never fires");
  const patches = images ? topPlaces(index).slice(0, 4).map(closeUp).filter(Boolean) : [];
  const signs = patches.length ? patches : firesOn(index).slice(0, 5).map(chip);
  if (signs.length) return element("span.summary", {}, signs);
  return element("span.summary.faint", {}, `${whole(counts[index])} rows`);
}
