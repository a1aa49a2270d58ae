"""What any program needs: text for people, paths, files, the log, and starting helpers."""
