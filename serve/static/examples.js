// What each view opens with.

export const PROMPT =
  "Captain Harwood had left the brass lantern with Miss Ellery, and the key of the boathouse with old Tobias " +
  "Finch. All that night the rain beat upon the shutters, and nobody in the village slept. In the morning Captain " +
  "Harwood came up from the harbour, and found Miss Ellery waiting at the gate.\n" +
  '"Where is old Tobias';

export const EXAMPLE_SEED = 15; // the first text is the same at each visit

export const QUESTION = "Why do owls hunt at dusk?";

export const PASSAGE =
  "Tobias Finch kept the lighthouse, and Marian Grey kept the inn. " +
  "When the storm came, Tobias Finch left the lighthouse, and Marian Grey left the inn.";

export const SENTENCES = {
  en: "My sister bought a small red car yesterday. I don't know why she never drives it.",
  fr: "Ma sœur a acheté une petite voiture rouge hier. Je ne sais pas pourquoi elle ne la conduit jamais.",
};

export const BAG = [3, 1, 4, 0, 2, 5, 1, 7, 3, 2];
