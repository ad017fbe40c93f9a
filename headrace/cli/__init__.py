"""The `headrace` command. `main` is the entry point, `app` lists the commands, and `commands` holds them."""
