"use strict";
for (const copy of document.querySelectorAll("img[data-copy]")) {
  copy.src = document.getElementById("picture-" + copy.dataset.copy).src;
}
const menus = [...document.querySelectorAll("select")];
const cards = [...document.querySelectorAll(".failure")];

function filter() {
  const chosen = menus.filter((menu) => menu.value !== "");
  for (const card of cards) {
    card.hidden = chosen.some((menu) => card.dataset[menu.name] !== menu.value);
  }
  for (const section of document.querySelectorAll("section.failures")) {
    section.hidden = chosen.length > 0 && !section.querySelector(".failure:not([hidden])");
  }
  const shown = cards.filter((card) => !card.hidden).length;
  document.querySelector("output").textContent = `${shown} of the ${cards.length} on this page`;
  document.getElementById("no-match").hidden = shown > 0 || chosen.length === 0;
}

for (const menu of menus) menu.addEventListener("change", filter);
// A browser restores the menus after a reload.
if (menus.length) addEventListener("pageshow", filter);
