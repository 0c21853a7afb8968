"""What a model is asked, so that it writes conversations of its own."""

TOPICS = (
    *("volcanoes", "baking bread", "the Roman Empire", "learning the guitar", "black holes", "a job interview"),
    *("saving for retirement", "house plants", "the water cycle", "chess openings", "running a marathon", "vaccines"),
    *("a trip to Japan", "electric cars", "honey bees", "the French Revolution", "prime numbers", "sleeping well"),
    *("photography", "training a puppy", "inflation", "coral reefs", "public speaking", "making coffee", "jazz"),
    *("relational databases", "a birthday party", "earthquakes", "moving house", "solar panels", "Greek myths"),
    *("the immune system", "opening a restaurant", "fractions", "camping in winter", "neural networks", "football"),
    *("writing a novel", "recycling", "the Moon", "vegetarian cooking", "version control", "meditation", "bridges"),
    *("the printing press", "learning Spanish", "dinosaurs", "buying a bicycle", "elections", "photosynthesis"),
    *("a team meeting", "watercolour painting", "the Amazon river", "probability", "first aid", "video games"),
    *("climate change", "a wedding speech", "ancient Egypt", "computer networks", "knitting", "time management"),
    *("whales", "a small budget", "electricity", "film music", "customer complaints", "sorting algorithms"),
    *("mountain walking", "the Silk Road", "genes", "fixing a leaking tap", "online privacy", "philosophy"),
    *("growing tomatoes", "air travel", "exam revision", "the stock market", "libraries", "thunderstorms"),
)
ABOUT_TOPICS = (
    "Explain {} to a beginner.",
    "Give me five facts about {}.",
    "What do people get wrong about {}?",
    "Write a short story that involves {}.",
    "Write a poem about {}.",
    "Draft an email to a colleague about {}.",
    "I have a week to learn about {}. Make me a plan.",
    "Write a Python function that has to do with {}.",
    "Make up an arithmetic problem about {}, and solve it step by step.",
    "Hi! I've been thinking about {} lately. Any advice?",
    "Describe {} as a JSON object.",
    "Write a dialogue between two friends about {}.",
)
ABOUT_TEXT = (
    "Summarise this passage.\n\n{}",
    "{}\n\nWho and what is mentioned above?",
    "Rewrite this in plain modern English:\n\n{}",
    "Correct any mistakes, and give the text back:\n\n{}",
)
ABOUT_CODE = (
    "What does this code do?\n\n```python\n{}\n```",
    "```python\n{}\n```\n\nAdd comments to this code.",
    "Is there a bug here?\n\n```python\n{}\n```",
)
FOLLOW_UPS = (  # each names its subject, since other conversations may have come between
    "Back to {}: can you say that more simply?",
    "About {}, please give an example.",
    "Summarise what you told me about {}.",
    "Thanks. What else should I know about {}?",
    "Turn your answer on {} into a list.",
    "I don't follow the last thing you said about {}. Why is that?",
    "Ask me three questions on {}.",
    "Could you make your answer about {} more formal?",
)
TELLING = ("Please keep this in mind. {}", "{} I'll need that later.", "{}")
NOTED = ("Noted.", "All right, I have it.", "Thank you for telling me.")
ASKING = ("What did I tell you about {}?", "Remind me about {}.")
