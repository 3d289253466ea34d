"""Commands: parse, call, print. Each imports what it needs late, so that --help is quick."""
