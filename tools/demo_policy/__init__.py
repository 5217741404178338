"""How the demo's policy is made and measured. See docs/demo.md."""
