// The side panel: all that is known of one op or group.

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

// `linked` are its counterparts in another tab, and `go` shows a unit.
function showDetails(unit, linked, go) {
  const { facts, graph } = unit, list = html("dl");
  const row = (label, ...content) => content[0] && list.append(html("dt", {}, label), html("dd", {}, ...content));
  const links = (units) => {
    const buttons = units.slice(0, MAX_LINKS).map((each) => button(each.title, () => go(each)));
    return units.length > MAX_LINKS ? [...buttons, `and ${units.length - MAX_LINKS} more`] : buttons;
  };
  const share = (part, whole, suffix) => part && `${scaled(part, suffix)} (${scaled((100 * part) / whole)}%)`;

  if (facts.Site) {
    row("Site", html("code", { id: "site" }, facts.Site), button("Copy", () => copySite(unit), { id: "copy" }));
  }
  row("Node", facts.Node);
  row("Module", unit.path);
  if (unit.parts) {
    const counts = [...statusCounts(unit)].filter(([status]) => status);
    row("Nodes", [unit.items.length, ...counts.map(([status, count]) => `${count} ${status}`)].join("\n"));
  }
  row("Status", unit.status);
  row("Shape", [unit.shape, facts.Dtype, facts.Size].filter(Boolean).join(", "));
  row("Values", facts.Values);
  row("Inputs", facts.Inputs);
  row("FLOPs", share(unit.flops, graph.root.flops, "FLOP"));
  row("Saved for backward", share(unit.saved, graph.root.saved, "B"));
  row("Holds", facts.Notes);
  const given = graph.colourings.find((each) => each.isGiven), number = given?.of(unit);
  if (number !== undefined && given.unit !== "FLOP") row(given.title, scaled(number, given.unit));
  row("Source", facts.Source);
  row("Code", facts.Code && html("code", {}, facts.Code));
  if (linked.length) row(linked[0].graph.title === "backward" ? "Backward" : "Forward", ...links(linked));
  if (!unit.parts) {
    row("Comes from", ...links(unit.from));
    row("Goes to", ...links(unit.to));
  }
  byId("details").replaceChildren(html("h1", {}, unit.title), list);
}
