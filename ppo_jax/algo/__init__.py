"""PPO as pure functions. Nothing here touches a file, a clock or a thread."""
