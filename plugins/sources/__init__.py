"""The sources that read files: on disk, behind a URL, in an object store or on the Hugging Face hub."""
