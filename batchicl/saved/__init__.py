"""The format of a saved model, and reading and writing its files in a folder or on the Hub. Nothing here needs torch.

The format:
    schema      describes what the JSON files hold
    migrate     has the format's number, and converts the files of earlier formats

Reading (start at `folder.SavedFolder.find`):
    folder      names the files, and checks them as they are read

Writing (start at `writing.save` and `writing.push`):
    writing     adds the config and the card to a model's files, and puts them in a folder or on the Hub
    replacing   replaces an earlier save in a folder, wholly or not at all
    card        writes the model card

`batchicl.pretrained` turns a model with an LM into these files and back. A student does so in `batchicl.app.teaching`.
"""
