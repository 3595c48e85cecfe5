#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/os.h"
#include "data/formats/cell_text.h"
#include "data/record_file.h"
#include "data/splits.h"
#include "support/expect_error.h"
#include "support/scratch_folder.h"
#include "text/unicode.h"

namespace ferrule::data {
namespace {

using ::testing::ElementsAre;
using Names = std::vector<std::string>;

class Formats : public ::testing::Test {
 protected:
  Json read(const std::string& name, std::string_view contents) {
    os::File(folder / name, os::File::Mode::Replace).write(contents);
    Json records = Json::array();
    lines.clear();
    for_each_record(DataSource::of_file(folder / name), options, [&](const RawRecord& record) {
      records.push_back(parse_json(record.json, name));
      lines.push_back(record.line);
    });
    return records;
  }

  testing::ScratchFolder folder;
  DataOptions options;
  std::vector<size_t> lines;
};

std::string any_text(const std::string& letters) {
  return *rc::gen::container<std::string>(rc::gen::elementOf(letters));
}

TEST_F(Formats, AnArraySplitsIntoItsElements) {
  EXPECT_TRUE(rc::check([&] {
    const auto punctuation = [] { return any_text("[]{},\"\\\n a"); };
    Json array = Json::array();
    for (int count = *rc::gen::inRange(0, 6); count > 0; --count)
      array.push_back({{punctuation(), Json::array({punctuation(), Json::object()})}});
    RC_ASSERT(read("a.json", array.dump(*rc::gen::element(-1, 0, 2))) == array);
  }));
}

TEST_F(Formats, ATableAsPeopleSaveItIsTheCleanOne) {
  const Json clean =
      Json::parse(R"([{"prompt": "a, b", "completion": "c\n\"d\""}, {"prompt": "e", "completion": "4"}])");
  for (const std::string_view table : {
           "prompt,completion\n\"a, b\",\"c\n\"\"d\"\"\"\ne,4\n",
           "\xEF\xBB\xBF\"Prompt\";\"COMPLETION \"\r\na, b;\"c\r\n\"\"d\"\"\"\r\n;\r\n\r\ne;4",
           "sep=\t\rprompt\tcompletion\t\t\ra, b\t\"c\r\"\"d\"\"\"\t\t\re\t4\t\t\t\r",
           "Prompt\nMade on,\"1 May\n\nprompt, completion\n\"a, b\", \"c\n\"\"d\"\"\" \nprompt, completion\ne, 4\n",
           ",prompt,completion\n0,\"a, b\",\"c\n\"\"d\"\"\"\n1,e,4\n",
       }) {
    EXPECT_EQ(read("a.CSV", table), clean) << table;
  }
  EXPECT_THAT(lines, ElementsAre(2, 4));
}

TEST_F(Formats, ATablesCellsComeBackAsTheyWereWritten) {
  EXPECT_TRUE(rc::check([&] {
    const char separator = *rc::gen::element(',', ';', '\t', '|');
    const std::string line_end = *rc::gen::element("\n", "\r\n", "\r");
    std::string table = format_text("instruction{}output\n", separator);
    Json expected = Json::array();
    for (int count = *rc::gen::inRange(0, 40); count > 0; --count) {
      Json& record = expected.emplace_back();
      for (const std::string column : {"instruction", "output"}) {
        const std::string cell = any_text(",;\t|\"\n a") + 'a';
        record[column] = cell;
        const bool needs_quotes = cell.find_first_of({separator, '"', '\n'}) != std::string::npos;
        table += needs_quotes ? '"' + text::replaced(cell, "\"", "\"\"") + '"' : cell;
        table += column == "output" ? '\n' : separator;
      }
    }
    RC_ASSERT(read("a.csv", text::replaced(table, "\n", line_end)) == expected);
  }));
}

TEST_F(Formats, AnyTableIsReadOrRefusedWithItsLine) {
  EXPECT_TRUE(rc::check([&] {
    try {
      read("a.csv", *rc::gen::element("", "text\n", "text,input\n") + any_text(",;\"\n\r a"));
    } catch (const InputError& error) {
      RC_ASSERT(std::string_view(error.what()).find("a.csv line ") != std::string_view::npos);
    }
  }));
}

TEST_F(Formats, AnAmbiguousTableIsRefused) {
  for (const auto& [table, message] : {
           std::pair("prompt,completion\n\"a\nb\",c\nd,e,f\n", "line 4: the row has 3 cells, and the header 2"),
           {"prompt,completion\na,b\n\nc,\"d\ne,f\n", "line 4: a quote is never closed"},
           {"prompt,completion\n\"Hi\" he said,b\n", "line 2: text follows a closing quote"},
           {"Title\ntext,Text\na,b\n", "line 2: two columns are called 'text'"},
           {"text\ncaf\xE9\n", "line 2: not UTF-8"},
           {"messages\n\"[{'role': 'user'}]\"\n", "line 2: 'messages'"},
           {"prompt,completion\n[{'role': 'user'}],a\n", "line 2: 'prompt'"},
       }) {
    EXPECT_ERROR(read("a.csv", table), InputError, message);
  }
}

TEST_F(Formats, ATablesColumns) {
  EXPECT_EQ(read("a.csv", "Text\none, two\n\"three\"\n").dump(), R"([{"text":"one, two"},{"text":"three"}])");
  EXPECT_EQ(read("a.csv", "body,kind\na,text\n").dump(), R"([{"body":"a","kind":"text"}])");
  EXPECT_EQ(read("a.csv", "prompt,completion\n[a],\n").dump(), R"([{"prompt":"[a]","completion":null}])");
  EXPECT_EQ(read("a.tsv", "messages\n[{\"role\": \"user\"}]\n").dump(), R"([{"messages":[{"role":"user"}]}])");
  options.text_column = "Body";
  EXPECT_EQ(read("a.csv", "Notes\nid;BODY\n1;a\n").dump(), R"([{"id":"1","Body":"a"}])");
}

TEST_F(Formats, PlainTextByLineParagraphOrDocument) {
  const std::string text = "\xEF\xBB\xBFone\r\ntwo\r\n \r\n\r\nthree\r\n";
  EXPECT_EQ(read("a.txt", text).dump(), R"([{"text":"one"},{"text":"two"},{"text":"three"}])");
  options.text_unit = TextUnit::Paragraph;
  EXPECT_EQ(read("a.txt", text).dump(), R"([{"text":"one\ntwo"},{"text":"three"}])");
  EXPECT_THAT(lines, ElementsAre(1, 5));
  options.text_unit = TextUnit::Document;
  EXPECT_EQ(read("a.txt", text).dump(), R"([{"text":"one\ntwo\n \n\nthree\n"}])");
}

TEST_F(Formats, ALineEndMayStraddleTwoReads) {
  for (size_t length = 65533; length < 65538; ++length) {
    EXPECT_EQ(read("a.txt", std::string(length, 'a') + "\r\nb").size(), 2);
    EXPECT_THAT(lines, ElementsAre(1, 2));
  }
}

TEST_F(Formats, ObjectsMayTakeAnyLinesOrLieInAWrapper) {
  EXPECT_TRUE(rc::check([&] {
    const auto punctuation = [] { return any_text("[]{},:\"\\\n a"); };
    Json records = Json::array();
    std::string text;
    const int indent = *rc::gen::element(-1, 0, 2);
    for (int count = *rc::gen::inRange(1, 6); count > 0; --count) {
      records.push_back({{punctuation(), Json::array({Json{{"text", 1}}, Json::object()})}, {"text", punctuation()}});
      text += records.back().dump(indent) + *rc::gen::element("\n", "", ",\n", " \n\n");
    }
    RC_ASSERT(read("a.jsonl", text) == records);
    const Json wrapper = {
        {"version", punctuation()}, {"authors", {{{"name", "a"}}}}, {"data", records}, {"more", {1, 2}}};
    RC_ASSERT(read("a.json", wrapper.dump(indent)) == records);
    RC_ASSERT(read("a.txt", wrapper.dump(indent)) == records);
  }));
  EXPECT_EQ(read("a.json", "```json\n// Two\n[{\"text\": \"a\"},\n{\"text\": \"b\"},]\n```\n").size(), 2);
  EXPECT_THAT(lines, ElementsAre(3, 4));
  EXPECT_ERROR(read("a.json", R"({"train": [{"text": "a"}], "test": [{"text": "b"}]})"), InputError,
               "both 'train' and 'test' hold data");
  EXPECT_ERROR(read("a.json", R"({"data": [{"text": "a"}, {"text": "b"})"), InputError, "the array is never closed");
}

TEST_F(Formats, ALineThatIsCutTakesNoOtherWithIt) {
  const std::string whole = R"({"messages": [{"role": "user", "content": "a \" b"}, {"n": 1}], "x": {}})";
  for (size_t length = 1; length < whole.size(); ++length) {
    os::File(folder / "a.jsonl", os::File::Mode::Replace).write(whole + '\n' + whole.substr(0, length) + '\n' + whole);
    Names records;
    for_each_record(DataSource::of_file(folder / "a.jsonl"), options,
                    [&](const RawRecord& raw) { records.push_back(raw.json); });
    EXPECT_THAT(records, ElementsAre(whole, whole.substr(0, length), whole));
  }
}

TEST_F(Formats, AnyTextIsReadOrRefused) {
  EXPECT_TRUE(rc::check([&] {
    std::string text;
    for (const char* piece : *rc::gen::container<std::vector<const char*>>(rc::gen::element<const char*>(
             "{", "}", "[", "]", "\"text\"", "\"data\"", ":", ",", "\n", "\t", "|", "\"", "\\", "input", "\xFF", "//")))
      text += piece;
    const std::filesystem::path path = folder / *rc::gen::element("a.json", "a.txt", "a.csv");
    os::File(path, os::File::Mode::Replace).write(text);
    try {
      for_each_record(DataSource::of_file(path), options, [](const RawRecord& raw) { RC_ASSERT(raw.line > 0U); });
    } catch (const InputError& error) {
      RC_ASSERT(std::string_view(error.what()).starts_with(path.string()));
    }
  }));
}

TEST(Records, HaveNullForWhatIsNoNumber) {
  EXPECT_EQ(parse_record(R"({"a": NaN, "b": [-Infinity, Infinity], "NaN": "\" NaN"})", "a").dump(),
            R"({"a":null,"b":[null,null],"NaN":"\" NaN"})");
}

TEST_F(Formats, ATxtFileIsReadAsWhatItHolds) {
  const Json pair = Json::parse(R"([{"question": "a", "answer": "b"}])");
  for (const char* text : {"Question\tAnswer\r\na\tb\r\n", "Export\n\nquestion;answer\na;b", "question, answer\na, b\n",
                           "| Question | Answer |\n|---|:--|\n| a | b |\n", R"({"question": "a", "answer": "b"})"})
    EXPECT_EQ(read("a.txt", text), pair) << text;
  for (const char* prose :
       {"Question, answer, and so on.\nThat is how it went.\nAll day.\n",
        "Roses are red, they say\nViolets are blue, or grey\nSo, there\n", "\tIndented.\n\tAlso.\n\tAnd this.\n",
        "[Intro]\n{soft} music\n", "int a;\nint b;\nint c;\n", "Context\nIt began.\n", "One line, only.\n",
        "Problem: x\nSolution: y\n", "Usage\nCall it so:\n{\"text\": \"a\"}\nThat is all.\n"})
    EXPECT_EQ(read("a.txt", prose).size(), std::ranges::count(std::string_view(prose), '\n')) << prose;
  for (const char* unclear : {"Frage\tAntwort\na\tb\n", "q,a\n1,2\n3,4\n", "{\"q\": 1}\n{\"q\": 2}\n"})
    EXPECT_ERROR(read("a.txt", unclear), InputError, "--sample-by");
  options.text_unit = TextUnit::Line;
  EXPECT_EQ(read("a.txt", "question\tanswer\n").dump(), R"([{"text":"question\tanswer"}])");
}

TEST_F(Formats, AnEncodingIsMarkedOrNamed) {
  using namespace std::string_literals;
  // A pair of surrogates, at each place around the end of a read.
  for (size_t length = 32764; length < 32770; ++length) {
    std::string text = "\xFF\xFE";
    for (size_t i = 0; i < length; ++i) text += "a\0"s;
    EXPECT_EQ(read("a.txt", text + "\x3D\xD8\x00\xDE"s)[0]["text"], std::string(length, 'a') + "😀");
  }
  EXPECT_ERROR(read("a.txt",
                    "\xFF\xFE"
                    "a\0\n\0b"s),
               InputError, "line 2: not UTF-16LE");
  EXPECT_ERROR(read("a.txt", "a\0b\0"s), InputError, "--encoding utf-16le");
  EXPECT_ERROR(read("a.txt", "a\ncaf\xE9"), InputError,
               "line 2: not UTF-8; save the file as UTF-8, or name its encoding");
  options.encoding = "cp1252";
  EXPECT_EQ(read("a.txt", "caf\xE9 \x80")[0]["text"], "café €");
  EXPECT_EQ(read("a.txt",
                 "\xEF\xBB\xBF"
                 "café")[0]["text"],
            "café");
  options.encoding = "utf-16";
  EXPECT_ERROR(read("a.txt", "a\0b\0"s), InputError, "give --encoding utf-16le or utf-16be");
  options.encoding = "klingon";
  EXPECT_ERROR(read("a.txt", "a"), InputError, "--encoding klingon is not known");
}

TEST_F(Formats, ABadRowCanBeLeftOutUnlessItMayHideOthers) {
  Names errors;
  options.on_bad_record = [&](const std::string& error) { errors.push_back(error.substr(error.find("line"), 6)); };
  EXPECT_EQ(read("a.csv", "prompt,completion\na,b\nc,d,e\n\"f\" g,h\n\xE9,i\nj,k\n").size(), 2);
  EXPECT_THAT(errors, ElementsAre("line 3", "line 4", "line 5"));
  EXPECT_ERROR(read("a.csv", "prompt,completion\na,\"b\nc,d\n"), InputError, "line 2: a quote is never closed");
}

TEST_F(Formats, ARecordThatDoesNotFitIsRefusedWithTheFigures) {
  options.memory_bytes = 6 << 20;
  for (const auto& [name, before, after] : {std::tuple("a.jsonl", "{\"text\":\"", "\"}"),
                                            {"a.json", "[{\"text\":\"", "\"}]"},
                                            {"a.csv", "text\n", ""},
                                            {"b.csv", "text\n\"", "\""},
                                            {"a.txt", "", ""}}) {
    EXPECT_EQ(read(name, before + std::string(1'000'000, 'a') + after).size(), 1);
    EXPECT_ERROR(read(name, before + std::string(2 << 20, 'a') + after), MemoryError,
                 "a record of 2.0 MiB takes about 12.0 MiB to read, and 6.0 MiB are left");
  }
}

TEST(Cells, ShowNumbersAsExcelDoes) {
  for (const auto& [value, code, shown] : std::vector<std::tuple<double, std::string_view, std::string_view>>{
           {4, "", "4"},
           {0.1 + 0.2, "General", "0.3"},
           {-12345678901, "General", "-12345678901"},
           {0.00001, "", "0.00001"},
           {1e21, "", "1E+21"},
           {0.125, "0%", "13%"},
           {0.125, "0.00%", "12.50%"},
           {1.005, "0.00", "1.01"},
           {501, "00000", "00501"},
           {2.5, "0.0#", "2.5"},
           {1234567.891, "#,##0.00", "1,234,567.89"},
           {-5, "\"$\"#,##0.00_);[Red]\\(\"$\"#,##0.00\\)", "($5.00)"},
           {12.5, "#,##0.00\\ [$€-407]", "12.50 €"},
           {3, "0 \"days\"", "3 days"},
           {0.5, "# ?/?", "0.5"},
           {7, "@", "7"},
           {1500, "0.00E+00", "1500"},
           {46027, "m/d/yy", "2026-01-05"},
           {46027.5, "yyyy\\-mm\\-dd\\ hh:mm:ss", "2026-01-05 12:00:00"},
           {1, "[$-409]d\\-mmm;@", "1900-01-01"},
           {0.75, "h:mm AM/PM", "18:00"},
           {1.5, "[h]:mm:ss", "36:00:00"}})
    EXPECT_EQ(number_text(value, code, false), shown) << code;
  EXPECT_EQ(number_text(0, builtin_format(14), true), "1904-01-01");
  EXPECT_EQ(unescaped_text("a_x000D_\nb_x005F_x000D__xD83D__xDE00__x12"), "a\nb_x000D_😀_x12");
}

TEST(Cells, TakeAnyFormatAndAnyEscape) {
  EXPECT_TRUE(rc::check([] {
    const double value = *rc::gen::element(0.0, -0.4, 1e-7, 46027.25, -1e14, 1e300);
    const std::string shown = number_text(value, any_text("0#?.,%;\"\\[]$-_*hmyE/ "), false);
    RC_ASSERT(shown.find_first_of("0123456789I") != std::string::npos || shown.find("inf") != std::string::npos);
    const std::string text = unescaped_text(any_text("_xD80") + "_x" + any_text("D8C0").substr(0, 4) + '_');
    RC_ASSERT(text::valid_utf8_length(text) == text.size());
  }));
}

Names files(const Names& names, const std::string& split, const std::string& subset = "") {
  return Splits(names, subset, "set").files_of(Names{split});
}

Names trained(const Names& names) { return Splits(names, "", "set").training_files(); }

TEST(SplitNames, SayWhichFilesBelongTogether) {
  const Names mlx = {"all.csv", "test.jsonl", "Train.jsonl", "train_small.jsonl", "valid.jsonl"};
  EXPECT_THAT(trained(mlx), ElementsAre("Train.jsonl"));
  EXPECT_THAT(files(mlx, "validation"), ElementsAre("valid.jsonl"));
  const Names hub = {"main/test-00000-of-00001.parquet", "main/train-00001-of-00002.parquet",
                     "main/train-00000-of-00002.parquet", "other/train-00000-of-00001.parquet"};
  EXPECT_THAT(files(hub, "train", "main"), ElementsAre(hub[2], hub[1]));
  EXPECT_THAT(trained({"dev/a.csv", "train/b.csv", "train/blood-test.csv"}),
              ElementsAre("train/b.csv", "train/blood-test.csv"));
  const Names series = {"train_gen-0-of-1.json", "train_sft-0-of-1.json"};
  EXPECT_THAT(files(series, "train_sft"), ElementsAre(series[1]));
  EXPECT_THAT(trained({"c4-train.0.json.gz", "c4-validation.0.json.gz", "c4.json.gz"}),
              ElementsAre("c4-train.0.json.gz"));

  EXPECT_ERROR(trained(hub), InputError, "choose one of main, other with --subset");
  EXPECT_ERROR(files(hub, "train", "mian"), InputError, "no subset 'mian'; its folders are main, other");
  EXPECT_ERROR(files(hub, "valid"), InputError, "no split 'valid'");
  EXPECT_ERROR(trained({"train.csv", "train.json"}), InputError, "several formats");
  EXPECT_ERROR(trained({"a.jsonl", "a.jsonl.gz"}), InputError, "several formats");
  EXPECT_ERROR(trained({"a.jsonl", "notes.txt"}), InputError, "several formats");
  EXPECT_ERROR(trained(series), InputError, "train_gen, train_sft with --split");
  EXPECT_ERROR(trained({"train.xls"}), InputError, ".xls files are not supported");
}

TEST(SplitNames, DropNoFileForAWordInAnothersName) {
  for (const char* other : {"driver-training.jsonl", "blood-test.csv", "dev-notes.jsonl", "train.jsonl",
                            "old/eval-tips.jsonl", "train_2.jsonl"})
    EXPECT_THAT(trained({"january.jsonl", "february.jsonl", other}),
                ::testing::UnorderedElementsAre("january.jsonl", "february.jsonl", other));
  EXPECT_THAT(trained({"driver-training.csv", "january.csv", "test_set.csv", "valid.csv"}),
              ElementsAre("driver-training.csv", "january.csv"));
  EXPECT_THAT(trained({"a_test.csv", "a_train.csv", "january.csv"}), ElementsAre("a_train.csv", "january.csv"));
  EXPECT_THAT(trained({"train_a.csv", "train_b.csv", "my_test.csv"}), ElementsAre("train_a.csv", "train_b.csv"));
  EXPECT_THAT(files({"january.jsonl", "train.jsonl"}, "train"), ElementsAre("train.jsonl"));
}

}  // namespace
}  // namespace ferrule::data
