"""The tagger: probes on each word's latents find spans, so it cannot give a value that the text lacks."""
