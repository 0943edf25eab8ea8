function makeSortable(table) {
  const headings = [...table.tHead.rows[0].cells];
  const body = table.tBodies[0];
  headings.forEach((heading, column) => {
    const isNumber = heading.classList.contains("number");
    const key = (row) => row.cells[column].dataset.value ?? row.cells[column].textContent;
    const compare = (a, b) => (isNumber ? key(a) - key(b) : key(a).localeCompare(key(b)));
    heading.addEventListener("click", () => {
      const order = heading.getAttribute("aria-sort");
      const descending = order ? order === "ascending" : isNumber;
      headings.forEach((other) => other.removeAttribute("aria-sort"));
      heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
      body.append(...[...body.rows].sort((a, b) => (descending ? compare(b, a) : compare(a, b))));
    });
  });
}

function makeFilterable(table, input) {
  input.addEventListener("input", () => {
    const wanted = input.value.toLowerCase();
    for (const row of table.tBodies[0].rows) row.hidden = !row.textContent.toLowerCase().includes(wanted);
  });
}

makeSortable(document.getElementById("kernels"));
makeFilterable(document.getElementById("kernels"), document.getElementById("filter"));

const { specs, explorer, palette } = JSON.parse(document.getElementById("figures").textContent);
for (const [name, spec] of Object.entries(specs)) {
  const element = document.getElementById(name);
  element.view = (await vegaEmbed(element, spec, { actions: false, renderer: "svg" })).view;
}
if (explorer) await explore(explorer, palette);
document.body.dataset.drawn = "true";
