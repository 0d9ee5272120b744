"""What every RPC passes through on any transport: authentication, admission and auditing."""
