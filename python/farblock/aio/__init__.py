"""The package's calls for asyncio. They have the names of the blocking ones, and are awaited."""
