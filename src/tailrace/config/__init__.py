"""The settings of `tailrace serve`, from TabbyAPI's files, the environment and flags."""
