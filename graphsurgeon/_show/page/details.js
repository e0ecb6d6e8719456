// The text around the graph: the answer above it, all that is known of one op or group, and what the words mean.

const MAX_LINKS = 12;

async function copySite(unit) {
  const button = byId("copy");
  if (!unit?.facts.Site || !button) return;
  try {
    await navigator.clipboard.writeText(unit.facts.Site);
    button.textContent = "Copied";
  } catch {
    // The browser withholds the clipboard, as it does in some frames.
    getSelection().selectAllChildren(byId("site"));
    button.textContent = "Selected: press Ctrl+C";
  }
}

function button(text, onclick, attributes = {}) {
  return Object.assign(html("button", attributes, text), { onclick });
}

// A group's results are those of its ops that something outside reads.
function groupFacts(unit) {
  const inside = new Set(unit.items), counts = [...statusCounts(unit)].filter(([status]) => status);
  const leaving = unit.items.filter((item) => !item.isEnd && item.to.some((each) => !inside.has(each)));
  const results = leaving.length ? leaving : unit.items.slice(-1), own = unit.parts.filter((part) => !part.parts);
  const listed = (items, fact) => {
    const texts = items.map((item) => item.facts[fact]).filter(Boolean);
    return [...(fact === "Source" ? new Set(texts) : texts)].slice(0, 3).join("\n");
  };
  const outside = (side) => [...new Set(unit.items.flatMap((item) => item[side]))].filter((each) => !inside.has(each));
  const facts = {
    Module: unit.path,
    Nodes: [unit.items.length, ...counts.map(([status, count]) => `${count} ${status}`)].join("\n"),
    Shape: unit.parent && listed(results, "Shape"),
    Values: unit.parent && listed(results, "Values"),
    Source: unit.parent && (listed(own, "Source") || listed(unit.items, "Source")),
  };
  return { facts, from: outside("from"), to: outside("to") };
}

// `linked` are its counterparts in another tab, and `go` shows a unit.
function showDetails(unit, linked, go) {
  const { graph } = unit, list = html("dl"), { facts, from, to } = unit.parts ? groupFacts(unit) : unit;
  const row = (label, ...content) => content[0] && list.append(html("dt", {}, label), html("dd", {}, ...content));
  const links = (units) => {
    const buttons = units.slice(0, MAX_LINKS).map((each) => button(each.title, () => go(each)));
    return units.length > MAX_LINKS ? [...buttons, `and ${units.length - MAX_LINKS} more`] : buttons;
  };

  if (unit.facts.Site) {
    row("Site", html("code", { id: "site" }, unit.facts.Site), button("Copy", () => copySite(unit), { id: "copy" }));
  }
  row("Status", unit.status);
  const { Site, Source, Code, ...others } = facts;
  for (const [label, text] of Object.entries(others)) row(label, text);
  row("Step", unit.steps?.replace(/\S+ /, ""));
  for (const measure of graph.measures) {
    const number = measure.of(unit), whole = measure.of(graph.root);
    const share = measure.addsUp && number > 0 && whole >= number ? ` (${scaled((100 * number) / whole)}%)` : "";
    if (number !== undefined) row(measure.title, measure.label(unit, 7) + share);
  }
  row("Source", Source);
  row("Code", Code && html("code", {}, Code));
  if (linked.length) row(`In ${linked[0].graph.title.split(":")[0]}`, ...links(linked));
  row("Comes from", ...links(from));
  row("Goes to", ...links(to));
  byId("details").replaceChildren(html("h1", {}, unit.title), list);
  byId("panel").scrollTop = 0;
}

function showAnswer({ sentences: [first, ...rest], headings, rows }, go) {
  const line = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const lines = rows.map(({ item, cells: [name, ...others] }) => line("td", [button(name, () => go(item)), ...others]));
  const table = rows.length ? [html("table", {}, line("th", headings), ...lines)] : [];
  byId("answer").replaceChildren(html("p", {}, html("strong", {}, first), ` ${rest.join(" ")}`), ...table);
}

// Only those that this tab uses.
function showWords(graph, meanings) {
  const used = new Set([...graph.measures.map(({ title }) => title), ...graph.edges.map(({ kind }) => kind)]);
  for (const { title, status, flag, steps, facts } of graph.units) {
    used.add(title.match(/^(inner gradient at|backward of|forward at) /)?.[1]);
    for (const word of [status, flag, steps && "Step", ...Object.keys(facts)]) used.add(word);
  }
  const arrow = (kind) => svg("svg", { width: 40, height: 10 }, svg("path", { class: `edge ${kind}`, d: "M0 5H38" }));
  const sample = (word) => {
    if (Object.hasOwn(STATUS_COLOURS, word)) return [swatch(statusColour(word), "")[0], word];
    return [word === "rewired" || word === "unused" ? arrow(word) : word];
  };
  const given = graph.measures.find((measure) => measure.isGiven && !Object.hasOwn(meanings, measure.title));
  const red = used.has("first NaN") || used.has("first infinite") ? " Red is where the trouble begins." : "";
  const entries = [
    [[arrow("")], "Leads from what makes a value to what reads it."],
    [[arrow("near")], "The same, into or out of what is selected."],
    [swatch("var(--end)", "Green"), "An input, an output or a weight."],
    [["+ and \u2212"], "A closed or an open group: a module, a loop, or some ops in a row. Stripes are its ops' statuses."],
    [["Thick outline"], "Blue is what is selected. A dashed one matches the search, or holds a match." + red],
    [["(%)"], "After a number in this panel: its share of the total of the whole tab."],
    [swatch("var(--heat)", "Shades"), "The deeper, the larger the number that Colour names. Blue shades are below zero."],
    ...(given ? [[[given.title], "What you gave as color_by. A group shows the total, or the largest in magnitude."]] : []),
    ...Object.entries(meanings).filter(([word]) => used.has(word)).map(([word, meaning]) => [sample(word), meaning]),
  ];
  const isFlag = (term) => (FLAGS.includes(term[0]) ? { class: "flag" } : {});
  byId("words").replaceChildren(...entries.flatMap(([term, text]) => [html("dt", isFlag(term), ...term), html("dd", {}, text)]));
}
