"""The Flax modules. They are channels-last and know no mesh."""
