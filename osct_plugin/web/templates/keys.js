// A key that is held down must not vote on the next photo too.
addEventListener("keydown", (event) => {
  if (event.repeat || event.ctrlKey || event.metaKey || event.altKey) return;
  [...document.querySelectorAll("[data-key]")].find((control) => control.dataset.key === event.key)?.click();
});
