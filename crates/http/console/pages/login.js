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
  const fields = [field("User", user), field("Password", password)];
  // A page is secure if it came over TLS or from this machine. The node cannot tell, because a proxy may stand between.
  if (!isSecureContext) {
    const consent = el("input", { required: true, type: "checkbox" });
    fields.push(field("This page has no TLS. Send my login in the clear", consent));
  }
  root.append(el("div", { class: "login" }, card("Log in to this cluster", form(fields, "Log in", submit))));
  user.focus();
}
