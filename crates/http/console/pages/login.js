// Asks for a user and a password.

import { logIn } from "../api.js";
import { card, el, field, form } from "../dom.js";

/**
 * @param {HTMLElement} root
 * @param {() => void} done
 */
export function login(root, done) {
  const user = el("input", { required: true, autocomplete: "username", autocapitalize: "none" });
  const password = el("input", { required: true, type: "password", autocomplete: "current-password" });
  const submit = () => logIn(user.value.trim(), password.value).then(done);
  root.append(
    el(
      "div",
      { class: "login" },
      card("Log in to this cluster", form([field("User", user), field("Password", password)], "Log in", submit)),
    ),
  );
  user.focus();
}
