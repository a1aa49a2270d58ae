"""The lasting record of what sharers did. The log, the account and the timeline all read it."""
