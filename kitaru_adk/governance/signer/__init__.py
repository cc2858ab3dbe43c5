"""An authority in a process of its own, which agents and approvers reach through a Unix socket."""
