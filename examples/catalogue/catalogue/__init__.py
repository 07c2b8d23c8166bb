"""Products and glossary translations, in two stores and two locales."""
