// Colours the nodes that are shown, and gives their legend.

const STATUS_COLOURS = {
  changed: "yellow", computed: "orange", spliced: "blue", reused: "grey", skipped: "node", removed: "orange",
  "partly merged": "blue", "changed mode": "yellow", added: "yellow", "computed once": "blue", shim: "yellow",
};
const statusColour = (status) => `var(--${STATUS_COLOURS[status] ?? "node"})`;

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}
const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS(byId("canvas").namespaceURI, tag), attributes, children);
const swatch = (colour, text) => [html("i", { style: `background: ${colour}` }), html("span", {}, text)];

function statusCounts(unit) {
  const counts = new Map();
  for (const { status } of unit.items) counts.set(status, (counts.get(status) ?? 0) + 1);
  return counts;
}

function paint(nodes, graph) {
  const { colouring } = graph;
  const legend = !colouring ? [] : colouring.of ? paintNumbers(nodes, colouring) : paintStatuses(nodes, graph);
  byId("legend").replaceChildren(...legend);
}

// The scale covers the nodes that are shown. Errors and the like span decades, and then it is logarithmic.
function paintNumbers(nodes, colouring) {
  const numbers = nodes.map((unit) => colouring.of(unit));
  const sizes = numbers.filter((n) => n && Number.isFinite(n)).map(Math.abs);
  const low = Math.min(...sizes), high = Math.max(0, ...sizes), isLog = !colouring.unit && high > 1000 * low;
  const colour = (number) => {
    if (!Number.isFinite(number)) return "var(--odd)";
    const size = Math.abs(number);
    const strength = size && (isLog ? 0.1 + (0.9 * Math.log(size / low)) / Math.log(high / low) : size / high);
    return `color-mix(in srgb, var(--${number < 0 ? "cold" : "heat"}) ${100 * strength}%, var(--node))`;
  };
  numbers.forEach((number, i) => {
    if (number !== undefined) nodes[i].element.firstChild.style.fill = colour(number);
    else if (!colouring.addsUp) nodes[i].element.classList.add("absent");
  });
  const steps = isLog ? [low, Math.sqrt(low * high), high] : [high / 2, high];
  const signs = [-1, 1].filter((sign) => numbers.some((number) => Number.isFinite(number) && number * sign > 0));
  const stops = [0, ...signs.flatMap((sign) => steps.map((step) => sign * step))].sort((a, b) => a - b);
  const others = new Set(numbers.filter((number) => number !== undefined && !Number.isFinite(number)));
  const keys = [...stops, ...others].flatMap((number) => swatch(colour(number), colouring.spell(number)));
  if (!colouring.addsUp && numbers.includes(undefined)) keys.push(html("i", { class: "absent" }), html("span", {}, "no value"));
  return [html("b", {}, colouring.title + (isLog ? ", on a logarithmic scale" : "")), ...keys];
}

// A group of mixed statuses gets a stripe for each, wide enough to see however few its ops.
function paintStatuses(nodes, graph) {
  for (const unit of nodes) {
    const counts = [...statusCounts(unit)], frame = unit.element.firstChild;
    if (counts.length === 1) {
      if (counts[0][0]) frame.style.fill = statusColour(counts[0][0]);
      continue;
    }
    const shares = counts.map(([, count]) => Math.max(count / unit.items.length, 0.1));
    const scale = (unit.place.width - 6) / shares.reduce((a, b) => a + b);
    let x = 3;
    counts.forEach(([status], i) => {
      const width = shares[i] * scale, style = `fill: ${statusColour(status)}`;
      frame.after(svg("rect", { class: "stripe", x, y: 3, width, height: unit.place.height - 6, style }));
      x += width;
    });
  }
  const statuses = [...statusCounts(graph.root).keys()].filter(Boolean);
  return statuses.flatMap((status) => swatch(statusColour(status), status));
}
