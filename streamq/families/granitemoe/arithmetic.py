SEARCH_IS_DEFAULT = True  # docs/quality.md has measured that it helps, on a real model.
