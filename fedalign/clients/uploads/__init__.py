"""What a client sends back: its reply, and how the reply is made smaller and counted."""
