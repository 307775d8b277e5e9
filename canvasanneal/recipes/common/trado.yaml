include: sdar
model: {path: Gen-Verse/TraDo-4B-Instruct}
