// The type checker knows the browser's globals, so undefined names are left to it.
module.exports = [require("@eslint/js").configs.recommended, { rules: { "no-undef": "off" } }];
