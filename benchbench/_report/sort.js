// A click on a heading sorts its table, best first, and a second click reverses that.
const words = new Intl.Collator("en", { numeric: true });

for (const heading of document.querySelectorAll("thead th")) {
  const button = document.createElement("button");
  button.append(...heading.childNodes);
  heading.append(button);
  button.addEventListener("click", () => {
    const before = heading.getAttribute("aria-sort");
    const rises = before ? before === "descending" : !heading.textContent.includes("\u2191");
    for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
    heading.setAttribute("aria-sort", rises ? "ascending" : "descending");

    const sign = rises ? 1 : -1;
    const text = (row) => row.cells[heading.cellIndex].textContent.trim();
    const number = (row) => parseFloat(text(row).replaceAll(",", ""));
    // A row without a figure comes last, either way.
    const byNumber = (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b));
    const byText = (a, b) => sign * words.compare(text(a), text(b));
    const body = heading.closest("table").tBodies[0];
    body.append(...[...body.rows].sort("prose" in heading.dataset ? byText : byNumber));
  });
}
