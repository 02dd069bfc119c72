"""From the files that publishers and users have to splits: layouts, annotations, tiling and downloads."""
