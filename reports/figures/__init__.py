"""Draws charts of scores and pictures of episodes, with Matplotlib."""
