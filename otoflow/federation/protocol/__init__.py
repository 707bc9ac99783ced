"""The plan, policy and messages that the coordinator and the sites share."""
