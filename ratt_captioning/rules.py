"""The rules that have changed between versions. A stored run may lack some: `storage.older.EDITIONS` says which."""

from typing import NamedTuple


class Rules(NamedTuple):
    splits_inner_stops: bool = True  # and other scripts' punctuation, which NLTK leaves on their words
    keeps_placeholders: bool = True  # <person>, @name and #topic are one word, as for the scorer
    tags_with_marks: bool = True  # a tag may hold the marks that scripts such as Devanagari write inside a word
    cuts_unspaced: bool = True  # a script without spaces is cut into characters
    decodes_entities: bool = True  # such as &amp;
    drops_markers: bool = True  # such as <start> and <end>
    invisible_is_blank: bool = True  # a caption of invisible characters alone is left out

    several_caption_columns: bool = True
    split_of_any_name: bool = True  # a column of train, val and test is the split
    lists_in_cells: bool = True
    records_in_cells: bool = True
    folder_column: bool = True  # Karpathy's `filepath` is the folder of `filename`
    other_spellings: bool = True  # a photo is found without its suffix, or with an accent encoded the other way
    copies_together: bool = True  # byte-equal photos are drawn into one part
    subjects_together: bool = True  # so are those of one group, and a few that share all their captions
    drawn_parts_stay: bool = True  # in later tasks and under --from, whatever their table's split says
    follows_subjects: bool = True  # under any spelling of their group, and under --from whatever the table's split
    part_folders: bool = True  # folders named train, val and test are the split
    drops_parted_copies: bool = True  # a training photo is left out if the table's split holds its copy out
    searches_subfolders: bool = True  # of --photos
    loose_endings: bool = True  # and of the table's folder, also for another machine's path or a number without zeros
    caption_files: bool = True  # a.caption is read as a.txt is

    follows_checkpoint: bool = True  # a ResNet takes the colours' mean and deviation from its config.json
    mean_token: bool = True  # a model with no class token gives its mean token, and must give one steady vector
    resnet_in_bf16: bool = True
    transformers_in_bf16: bool = True

    masks_keep_values: bool = True  # hard masks close the smallest, and do not round the others


TODAY = Rules()
