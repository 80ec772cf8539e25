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

function section(name, title, hint, ...content) {
  const heading = element("h3", {}, title, hint && element("small", {}, hint));
  return element(`section.${name}`, {}, heading, ...content);
}

const fact = (value, meaning, title) => element("span", { title }, element("b", {}, value), ` ${meaning}`);

// Tokens, as [{ text, logit }], each with a bar that is full at `largest`.
function logitList(tokens, largest) {
  // A transcoder's or a crosscoder's directions can be far from unit length.
  const digits = largest < 0.01 ? 4 : largest < 0.1 ? 3 : 2;
  const items = tokens.map(({ text, logit }) =>
    element(
      "li",
      { "--size": Math.abs(logit) / (largest || 1) },
      chip(text),
      element("span.number", {}, (logit < 0 ? "−" : "+") + Math.abs(logit).toFixed(digits)),
    ),
  );
  const hint = "The direction's direct effect on the next token's logits, without later layers";
  return element("ol.effects", { title: hint }, items);
}
