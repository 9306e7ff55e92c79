"""Keeps a command from changing the user's files and from reaching their trackers. Nothing here imports torch.

``shadow_files`` and ``trackers`` let the command go on as if it had. ``landlock`` stops whatever they do not see.
"""
