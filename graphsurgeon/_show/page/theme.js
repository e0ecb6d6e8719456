// Light or dark: as the reader last chose, or else as the system is set.

const byId = (id) => document.getElementById(id);

function rememberedTheme(choice) {
  try {
    if (choice) localStorage.setItem("graphsurgeon-theme", choice);
    return localStorage.getItem("graphsurgeon-theme");
  } catch {
    return null; // A notebook's frame has no storage.
  }
}

const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const rootClasses = document.documentElement.classList;
prefersDark.onchange = () => {
  const choice = rememberedTheme();
  rootClasses.toggle("dark", choice ? choice === "dark" : prefersDark.matches);
};
prefersDark.onchange();
byId("theme").onclick = () => rememberedTheme(rootClasses.toggle("dark") ? "dark" : "light");
